"""The benchmark itself: every agent on every workload, with the same seeds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import product

from elastic.bench.agents import DEFAULT_AGENTS, TUNABLE, clairvoyant, load_agent
from elastic.bench.agents.llm import LlmSettings, Reply
from elastic.bench.episode import Episode
from elastic.bench.interface import Agent, Reward, Terms
from elastic.bench.leaderboard import Leaderboard, rank_agents
from elastic.bench.runs import REFERENCE, EpisodeInputs, EpisodeRun
from elastic.bench.tuning import TuningFile, load_tuning
from elastic.bench.workloads import (
    CLASSES,
    FITTED_CLASSES,
    SHIFTED,
    Workload,
    workload_named,
    workloads_by_name,
)
from elastic.common.diagnostics import ASSUMPTION, KEY_ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.plugins import with_distinct_names
from elastic.common.sweep import Execution
from elastic.profiles.profile import profile_doubts
from elastic.sched import PolicyChoice


def bench(
    agents: Sequence[str | type[Agent]] = DEFAULT_AGENTS,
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
    agent_timeout_s: float = 60.0,
) -> Leaderboard:
    """Run autoscaling agents on the same simulated jobs, and rank them on each workload.

    Args:
        agents: Names as `--agents` takes them, or subclasses of `Agent`.
        workloads: Names of classes, or workloads from `workload_named` and `workload_of`.
        seeds: How many runs each agent gets on each workload.
        terms: The timing, limits and prices. By default, `Terms()`.
        reward: The reward that each run reports: `cost`, `sla` or `utility`.
        policy: The name of a replay policy, to share workers in place of the earliest deadline.
        tuning: A file from `write_tuning`, whose parameters replace the bundled ones.
        llm: How the `llm` agent reaches its model, or its recorded replies.
        execution: Where the runs are made, and whether they can be resumed.
        reference: Whether to run the clairvoyant too.
        agent_timeout_s: The longest that your own agent may take over a decision. Such an agent
            runs in a subprocess. With 0 it has no limit and no subprocess, which suits a debugger.

    Returns:
        The leaderboard. An agent that fails a run raises no error, and is among its `failures`.

    Raises:
        InputError: An argument or a file is wrong, or a workload is too large for the cluster.
    """
    if not 0 <= agent_timeout_s <= 1e6:
        raise InputError("--agent-timeout must be from 0, for none, to a million seconds.")
    if not (1 <= seeds <= 1000 and agents and workloads):
        raise InputError("The benchmark needs an agent, a class, and 1 to 1,000 --seeds.")
    chosen, terms = workloads_by_name(workloads), terms or Terms()
    if llm:
        llm = replace(llm, budget=llm.budget / (seeds * len(chosen)))
    specs = with_distinct_names(load_agent(agent, llm) for agent in dict.fromkeys(agents))
    policy_choice = PolicyChoice.of(policy) if policy else None
    inputs = EpisodeInputs(chosen, specs, terms, reward, policy_choice, agent_timeout_s)
    tuned, bundled = load_tuning(tuning), load_tuning()
    for workload in chosen.values():
        _require_feasible(workload, terms, reward)

    runs = []
    for name in chosen:
        parameters = {agent: tuned.parameters_for(name).get(agent, {}) for agent in specs}
        if reference:  # it tries the planner too, and must be the same whatever the tuning
            parameters[REFERENCE] = bundled.parameters_for(name).get("planner", {})
        for agent, seed in product(parameters, range(seeds)):
            runs.append(EpisodeRun(name, agent, seed, tuple(parameters[agent].items())))
    with inputs.sweep(execution) as sweep:
        sweep.run(runs)

    diagnostics = list(_assumptions(inputs, policy, tuned, llm))
    if not tuning and any(map(_is_changed_class, chosen.values())):
        diagnostics.append(Diagnostic("bench.changed_classes", KEY_ASSUMPTION))
    if seeds < 10:
        diagnostics.append(Diagnostic("bench.few_seeds", KEY_ASSUMPTION))
    diagnostics += profile_doubts(
        profile for one in chosen.values() for profile in one.profiles.values()
    )

    board = Leaderboard(list(chosen), list(specs), seeds, terms, reward, diagnostics=diagnostics)
    rows: dict[str, dict[str, list[dict[str, object]]]] = {
        name: defaultdict(list) for name in chosen
    }
    for run in runs:
        row = {"workload": run.workload, "agent": run.agent, "seed": run.seed} | sweep.results[run]
        board.replies.extend(Reply(*reply) for reply in row.pop("replies", []))
        if "timeline" in row:
            board.timelines[run.workload, run.agent or clairvoyant.NAME] = row.pop("timeline")
        if run.agent != REFERENCE:
            board.runs.append(row)
        rows[run.workload][run.agent].append(row)
    for name, runs_by_agent in rows.items():
        reference_runs = runs_by_agent.pop(REFERENCE, [])
        rank_agents(board, name, runs_by_agent, tuned.parameters_for(name), reference_runs)
    return board


def _require_feasible(workload: Workload, terms: Terms, reward: Reward) -> None:
    episode = Episode(workload.jobs(0), terms, reward=reward)
    needed = episode.work_s / episode.cutoff_s
    if needed > terms.max_workers:
        raise InputError(
            f"{workload.name} needs {needed:,.1f} workers on average, so no agent could finish it "
            f"on {terms.max_workers:,}. Raise --max-workers, or lower --hours."
        )


def _is_changed_class(workload: Workload) -> bool:
    """Whether a workload has the name of a bundled class, but other parameters."""
    is_class = workload.name.removesuffix(SHIFTED) in CLASSES + FITTED_CLASSES
    return is_class and workload.specs != workload_named(workload.name).specs


def _assumptions(
    inputs: EpisodeInputs, policy: str | None, tuned: TuningFile, llm: LlmSettings | None
) -> Iterator[Diagnostic]:
    """What the results take for granted about the terms, and about how the agents were tuned."""
    yield Diagnostic("bench.terms", ASSUMPTION, **asdict(inputs.terms))
    yield Diagnostic("bench.prices", ASSUMPTION, **asdict(inputs.terms))
    yield Diagnostic("bench.sharing", ASSUMPTION, policy=policy)
    untuned = [name for name in inputs.workloads if not tuned.parameters_for(name)]
    if untuned and any(agent in TUNABLE for agent in inputs.agents):
        if "ppo" in inputs.agents:
            yield Diagnostic("bench.untrained_ppo", ASSUMPTION)
        yield Diagnostic("bench.untuned", ASSUMPTION, workloads=untuned)
    elif inputs.terms != Terms() or policy:
        yield Diagnostic("bench.other_terms", ASSUMPTION)
    if llm:
        yield Diagnostic("bench.token_prices", ASSUMPTION, prices=llm.price_per_million)
    if tuned.version == 1 and "planner" in inputs.agents:
        yield Diagnostic("bench.migrated_tuning", KEY_ASSUMPTION)
