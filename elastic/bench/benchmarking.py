"""Every agent on every workload, with the same seeds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from elastic.bench.agents import DEFAULT, TUNABLE, Entrant, entrant, read_tuning
from elastic.bench.agents.llm.settings import LlmSettings, Reply
from elastic.bench.episode import Episode
from elastic.bench.interface import Agent, Reward, Terms
from elastic.bench.leaderboard import Leaderboard, Standings
from elastic.bench.reference import NAME
from elastic.bench.runs import REFERENCE, TIMEOUT_S, EpisodeInputs, EpisodeRun
from elastic.bench.workloads import CLASSES, GROUNDED, SHIFTED, Workload, named, workload_named
from elastic.common.diagnostics import ASSUMPTION, KEY_ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.plugins import with_distinct_names
from elastic.common.sweep import Execution
from elastic.profiles.profile import doubts_of
from elastic.sched import PolicyChoice

_MOST_SEEDS = 1000


def bench(
    agents: Sequence[str | type[Agent]] = DEFAULT,
    workloads: Sequence[str | Workload] = CLASSES,
    *,
    seeds: int = 10,
    terms: Terms | None = None,
    reward: Reward = "utility",
    policy: str | None = None,
    tuning: StrPath | None = None,
    llm: LlmSettings | None = None,
    execution: Execution | None = None,
    reference: bool = True,
    agent_timeout_s: float = TIMEOUT_S,
) -> Leaderboard:
    """`policy` is one of replay's, in place of sharing the workers by deadline.

    `reference` adds the clairvoyant. `agent_timeout_s` is for each decision of a user's own agent.
    """
    if not 0 <= agent_timeout_s <= 1e6:
        raise InputError("--agent-timeout must be from 0, for none, to a million seconds.")
    if not (1 <= seeds <= _MOST_SEEDS and agents and workloads):
        raise InputError(
            f"The benchmark needs an agent, a class, and 1 to {_MOST_SEEDS:,} --seeds."
        )
    chosen, terms = named(workloads), terms or Terms()
    for workload in chosen.values():
        _refuse_the_impossible(workload, terms, reward)
    llm = llm and replace(llm, budget=llm.budget / (seeds * len(chosen)))
    entrants = with_distinct_names(entrant(agent, llm) for agent in dict.fromkeys(agents))
    tuned, planner = read_tuning(tuning)
    if "planner" in agents:
        entrants["planner"] = Entrant(planner, planner)
    inputs = EpisodeInputs(
        chosen,
        entrants,
        terms,
        reward,
        PolicyChoice.of(policy) if policy else None,
        agent_timeout_s,
    )
    # A shifted class is met with what was tuned on its original.
    parameters = {name: tuned.get(name.removesuffix(SHIFTED), {}) for name in chosen}
    # The reference is the same whatever the tuning.
    bundled = read_tuning(None).parameters
    given = {
        name: parameters[name]
        | {REFERENCE: bundled.get(name.removesuffix(SHIFTED), {}).get("planner", {})}
        for name in chosen
    }
    runs = [
        EpisodeRun(name, agent, seed, tuple(given[name].get(agent, {}).items()), is_shown=not seed)
        for name in chosen
        for agent in [*entrants, *[REFERENCE] * reference]
        for seed in range(seeds)
    ]
    with inputs.sweep(execution) as sweep:
        sweep.run(runs)

    rows = {run: _row(run, sweep.results[run]) for run in runs}
    by_agent = defaultdict(list)
    for run, row in rows.items():
        by_agent[run.workload, run.agent].append(row)
    standings = [
        Standings(
            name,
            {a: by_agent[name, a] for a in entrants},
            parameters[name],
            by_agent[name, REFERENCE],
        )
        for name in chosen
    ]
    shown = {run: sweep.results[run].get("timeline") for run in runs}
    untuned = (
        [name for name in chosen if not parameters[name]] if set(entrants) & set(TUNABLE) else []
    )
    notes = list(_assumptions(terms, policy, untuned, llm, has_ppo="ppo" in entrants))
    notes += _key_assumptions(chosen, seeds, tuning)
    notes += doubts_of(profile for one in chosen.values() for profile in one.profiles.values())
    return Leaderboard(
        classes=list(chosen),
        agents=list(entrants),
        seeds=seeds,
        terms=terms,
        reward=reward,
        entries=[entry for one in standings for entry in one.entries],
        runs=[row for run, row in rows.items() if run.agent != REFERENCE],
        diagnostics=notes,
        timelines={
            name: {r.agent or NAME: t for r, t in shown.items() if t and r.workload == name}
            for name in chosen
        },
        replies=[Reply(*reply) for run in runs for reply in sweep.results[run]["replies"]],
        references=[entry for one in standings for entry in one.references],
        verdicts=[verdict for one in standings for verdict in one.verdicts()],
    )


def _refuse_the_impossible(workload: Workload, terms: Terms, reward: Reward) -> None:
    episode = Episode(workload.jobs(0), terms, reward=reward)
    needed = sum(pace.one_gpu_sample_s for pace in episode.paces) / episode.ends_s
    if needed > terms.max_workers:
        raise InputError(
            f"{workload.name} needs {needed:,.1f} workers on average, so no agent could finish it "
            f"on {terms.max_workers:,}. Raise --max-workers, or lower --hours."
        )


def _key_assumptions(
    chosen: dict[str, Workload], seeds: int, tuning: StrPath | None
) -> Iterator[Diagnostic]:
    stock = (name for name in chosen if name.removesuffix(SHIFTED) in CLASSES + GROUNDED)
    if not tuning and any(chosen[name].specs != workload_named(name).specs for name in stock):
        yield Diagnostic("bench.changed_classes", KEY_ASSUMPTION)
    if seeds < 10:
        yield Diagnostic("bench.few_seeds", KEY_ASSUMPTION)


def _row(run: EpisodeRun, result: dict[str, object]) -> dict[str, object]:
    where = {"workload": run.workload, "agent": run.agent, "seed": run.seed}
    if isinstance(axes := result.get("axes"), dict):
        return where | axes | {key: result[key] for key in ("reward", "out_of_budget")}
    return where | {key: result[key] for key in ("error", "out_of_budget")}


def _assumptions(
    terms: Terms, policy: str | None, untuned: list[str], llm: LlmSettings | None, *, has_ppo: bool
) -> Iterator[Diagnostic]:
    yield Diagnostic("bench.terms", ASSUMPTION, **asdict(terms))
    yield Diagnostic("bench.prices", ASSUMPTION, **asdict(terms))
    yield Diagnostic("bench.sharing", ASSUMPTION, policy=policy)
    if untuned and has_ppo:
        yield Diagnostic("bench.untrained_ppo", ASSUMPTION)
    if untuned:
        yield Diagnostic("bench.untuned", ASSUMPTION, workloads=untuned)
    elif terms != Terms() or policy:
        yield Diagnostic("bench.other_terms", ASSUMPTION)
    if llm:
        yield Diagnostic("bench.token_prices", ASSUMPTION, prices=llm.price_per_million)
