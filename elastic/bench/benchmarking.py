"""Every agent on every workload, with the same seeds."""

from collections.abc import Sequence
from dataclasses import replace

from elastic.bench.agents import DEFAULT, entrant, read_tuning
from elastic.bench.agents.llm import LlmSettings, Reply
from elastic.bench.episode import Episode
from elastic.bench.interface import Agent, Reward, Terms
from elastic.bench.leaderboard import Leaderboard, ranked
from elastic.bench.runs import EpisodeInputs, EpisodeRun
from elastic.bench.workloads import CLASSES, SHIFTED, Workload, named, workload_named
from elastic.errors import InputError
from elastic.files import StrPath
from elastic.plugins import with_distinct_names
from elastic.profiles.profile import doubts_of
from elastic.sched import PolicyChoice
from elastic.sweep import Execution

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
) -> Leaderboard:
    """`policy` is one of replay's, in place of sharing the workers by deadline."""
    if not (1 <= seeds <= _MOST_SEEDS and agents and workloads):
        raise InputError(
            f"The benchmark needs an agent, a class, and 1 to {_MOST_SEEDS:,} --seeds."
        )
    chosen, terms = named(workloads), terms or Terms()
    for workload in chosen.values():
        _refuse_the_impossible(workload, terms, reward)
    llm = llm and replace(llm, budget=llm.budget / (seeds * len(chosen)))
    entrants = with_distinct_names(entrant(agent, llm) for agent in dict.fromkeys(agents))
    tuned = read_tuning(tuning)
    inputs = EpisodeInputs(
        chosen, entrants, terms, reward, PolicyChoice.of(policy) if policy else None
    )
    # A shifted class is met with what was tuned on its original.
    parameters = {name: tuned.get(name.removesuffix(SHIFTED), {}) for name in chosen}
    runs = [
        EpisodeRun(
            name, agent, seed, tuple(parameters[name].get(agent, {}).items()), is_shown=not seed
        )
        for name in chosen
        for agent in entrants
        for seed in range(seeds)
    ]
    with inputs.sweep(execution) as sweep:
        sweep.run(runs)

    rows = {run: _row(run, sweep.results[run]) for run in runs}
    entries = [
        entry
        for name in chosen
        for entry in ranked(
            name,
            {a: [row for run, row in rows.items() if run[:2] == (name, a)] for a in entrants},
            parameters[name],
        )
    ]
    shown = {run: sweep.results[run].get("timeline") for run in runs}
    untuned = (
        [name for name in chosen if not parameters[name]] if set(entrants) & set(DEFAULT) else []
    )
    said = _assumptions(terms, policy, untuned, llm) + _cautions(chosen, seeds, tuning)
    doubts = doubts_of(profile for one in chosen.values() for profile in one.profiles.values())
    return Leaderboard(
        classes=list(chosen),
        agents=list(entrants),
        seeds=seeds,
        terms=terms,
        reward=reward,
        entries=entries,
        runs=list(rows.values()),
        assumptions=said + doubts,
        doubts=doubts,
        timelines={
            name: {r.agent: t for r, t in shown.items() if t and r.workload == name}
            for name in chosen
        },
        replies=[Reply(*reply) for run in runs for reply in sweep.results[run]["replies"]],
    )


def _refuse_the_impossible(workload: Workload, terms: Terms, reward: Reward) -> None:
    episode = Episode(workload.jobs(0), terms, reward=reward)
    needed = sum(pace.one_gpu_sample_s for pace in episode.paces) / episode.ends_s
    if needed > terms.max_workers:
        raise InputError(
            f"{workload.name} needs {needed:,.0f} workers on average, so no agent could finish it "
            f"on {terms.max_workers:,}. Raise --max-workers, or lower --hours."
        )


def _cautions(chosen: dict[str, Workload], seeds: int, tuning: StrPath | None) -> list[str]:
    said = []
    stock = (name for name in chosen if name.removesuffix(SHIFTED) in CLASSES)
    if not tuning and any(chosen[name].specs != workload_named(name).specs for name in stock):
        said.append(
            "The classes were changed, and the built-in agents are tuned for the originals."
        )
    if seeds < 10:
        said.append("Under ten seeds, the intervals are too narrow, and the tests find little.")
    return said


def _row(run: EpisodeRun, result: dict[str, object]) -> dict[str, object]:
    where = {"workload": run.workload, "agent": run.agent, "seed": run.seed}
    if isinstance(axes := result.get("axes"), dict):
        return where | axes | {key: result[key] for key in ("reward", "out_of_budget")}
    return where | {"error": result["error"]}


def _assumptions(
    terms: Terms, policy: str | None, untuned: list[str], llm: LlmSettings | None
) -> list[str]:
    said = [
        f"Agents decide every {terms.interval_s:g} s, on {terms.min_workers} to "
        f"{terms.max_workers:,} workers. A worker is billed from its order, and arrives "
        f"{terms.provisioning_s:g} s later.",
        f"A worker-hour costs {terms.price_per_worker_hour:g}, a stored GB-hour "
        f"{terms.price_per_gb_hour:g}, and a shuffled GB {terms.price_per_network_gb:g}.",
        f"Workers are shared out by {policy or 'earliest deadline'}. Every agent is given "
        "estimates of each job's time left, which err by about 20% on a stage.",
    ]
    if untuned:
        said.append(
            f"The built-in agents are not tuned for {', '.join(untuned)}, so the rules have their "
            "documented defaults. For a fair contest, run `elastic bench tune` and give --tuning."
        )
    elif terms != Terms() or policy:
        said.append(
            "Unless --tuning is given, the built-in agents were tuned on the default terms."
        )
    if llm:
        said.append("A million tokens cost {:g} in and {:g} out.".format(*llm.price_per_million))
    return said
