"""`elastic bench`. Its `train` and `tune` take the workloads and terms given before them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option, Typer

from elastic.commands import options, spec_options
from elastic.commands.log_options import LogSource, reads_a_log
from elastic.common.errors import InputError

if TYPE_CHECKING:
    from elastic.bench import Terms, Workload

app = Typer(rich_markup_mode=None)

_RULES_AND_OURS = "fixed,hpa,spark,planner"
Real = Annotated[Path | None, Option("--log", metavar="LOG", help="A real log, as the workload.")]
Out = Annotated[Path, Option(metavar="FILE", help="Where to save it.")]


@dataclass(frozen=True)
class _Setting:
    workloads: Callable[[], list["Workload"]]
    terms: "Terms"
    reward: Any


@app.callback(invoke_without_command=True)
@reads_a_log(Real)
def bench(
    context: Context,
    source: LogSource | None,
    agents: Annotated[
        str,
        Option(
            "--agents",
            "--agent",
            metavar="A,B",
            help="fixed, hpa, spark, planner, ppo, ppo:FILE, random, llm, "
            "or your own as module:Class.",
        ),
    ] = f"{_RULES_AND_OURS},ppo",
    classes: Annotated[
        str | None,
        Option(
            metavar="A,B",
            show_default="the first six",
            help="etl, queries, training, graph, streaming, mixed; swim, alibaba, itp.",
        ),
    ] = None,
    shifted: Annotated[
        bool, Option("--shifted", help="Their variants that nothing trains on.")
    ] = False,
    spec: spec_options.SpecFile = None,
    arrivals: Annotated[
        Literal["poisson", "bursty", "daily", "periodic"] | None, Option(help="Their pattern.")
    ] = None,
    jobs_per_hour: spec_options.JobsPerHour = None,
    size: spec_options.Size = None,
    duration: spec_options.Duration = None,
    hours: Annotated[float | None, Option(help="How long jobs keep arriving.")] = None,
    seeds: Annotated[int, Option(help="How many runs of each agent on each workload.")] = 10,
    interval: Annotated[float, options.time_option(help="Between decisions.")] = 15.0,
    provisioning_delay: Annotated[
        float, options.time_option(help="From ordering a worker to having it.")
    ] = 60.0,
    max_workers: Annotated[int, Option(help="The largest cluster.")] = 256,
    price: Annotated[float, Option(metavar="MONEY", help="Of a worker-hour.")] = 0.2,
    reward: Annotated[
        Literal["cost", "sla", "utility"], Option(help="What a learner is paid for.")
    ] = "utility",
    policy: Annotated[
        str | None,
        Option(
            metavar="NAME", show_default="by deadline", help="One of replay's, to share workers."
        ),
    ] = None,
    tuning: Annotated[
        Path | None, Option(metavar="FILE", help="Parameters from `elastic bench tune`.")
    ] = None,
    reference: Annotated[
        bool, Option(help="Also run the clairvoyant, which takes most of the time.")
    ] = True,
    agent_timeout: Annotated[
        float, options.time_option(help="For each decision of your own agent. 0 suits a debugger.")
    ] = 60.0,
    llm_url: Annotated[
        str | None,
        Option(metavar="URL", help="An OpenAI-compatible endpoint. Its key: ELASTIC_LLM_API_KEY."),
    ] = None,
    llm_model: Annotated[str | None, Option(metavar="NAME", help="The model to ask.")] = None,
    llm_every: Annotated[
        float, options.time_option(help="Of simulated time between questions.")
    ] = 300.0,
    llm_timeout: Annotated[float, options.time_option(help="For each answer.")] = 30.0,
    llm_budget: Annotated[float, Option(metavar="MONEY", help="The most to spend in all.")] = 1.0,
    llm_price: Annotated[str, Option(metavar="IN,OUT", help="Of a million tokens.")] = "1,4",
    llm_record: Annotated[Path | None, Option(metavar="FILE", help="Save the replies.")] = None,
    llm_replay: Annotated[Path | None, Option(metavar="FILE", help="Use saved replies.")] = None,
    workers: options.Workers = None,
    dask: options.Dask = None,
    journal: options.Journal = None,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Benchmark autoscaling agents on six classes of batch work."""
    from elastic import bench as library
    from elastic.commands.sweeps import execution
    from elastic.report import terminal
    from elastic.report.leaderboard import failure_warnings, print_leaderboard

    changes = spec_options.changes(hours, arrivals, jobs_per_hour, size, duration)
    if source and (arrivals or jobs_per_hour or size or duration):
        raise InputError("A --log has its own arrivals, sizes and durations. Drop those options.")
    terms = library.Terms(interval, provisioning_delay, 1, max_workers, price)
    setting = _Setting(
        lambda: _workloads(classes, shifted, spec, source, changes, profiles), terms, reward
    )
    context.meta["bench"] = setting
    if context.invoked_subcommand:
        return

    names, llm = options.names(agents), None
    options.load_policies(policy)
    _load_agents(names)
    trained = [Path(name.removeprefix("ppo:")) for name in names if name.startswith("ppo:")]
    options.check_outputs(*trained, *filter(None, [tuning]), report=report, llm_record=llm_record)
    if llm_url or llm_model or llm_replay:
        prices: Any = tuple(options.numbers("--llm-price", llm_price))
        replies = library.read_replies(llm_replay) if llm_replay else None
        llm = library.LlmSettings(
            llm_url, llm_model, llm_every, llm_timeout, llm_budget, prices, replies
        )
        names.append("llm")
    with execution(workers, dask, journal) as where:
        found = library.bench(
            names,
            setting.workloads(),
            seeds=seeds,
            terms=terms,
            reward=reward,
            policy=policy,
            tuning=tuning,
            llm=llm,
            reference=reference,
            agent_timeout_s=agent_timeout,
            execution=where,
        )
    for warning in failure_warnings(found):
        terminal.warn(warning)
    if llm_record:
        library.write_replies(found.replies, llm_record)
    if report:
        from elastic.report.html import write_bench_report

        write_bench_report(found, report, command=options.command_line(context))
        terminal.tell(f"Saved {report}")
    if as_json:
        terminal.print_json(found.summary())
    else:
        print_leaderboard(found)
    if not found.entries:
        raise library.AgentError("No agent finished all its runs of any workload.")


@app.command()
def train(
    context: Context,
    out: Out = Path("ppo.json"),
    steps: Annotated[int, Option(help="Decisions to learn from.")] = 150_000,
    seed: int = 0,
) -> None:
    """Train a PPO agent, for --agents ppo:FILE."""
    from elastic import bench as library
    from elastic.report import terminal

    setting: _Setting = context.meta["bench"]
    options.check_outputs(out=out)
    with terminal.progress_bar("Steps") as on_progress:
        library.train(
            out,
            setting.workloads(),
            steps=steps,
            terms=setting.terms,
            reward=setting.reward,
            seed=seed,
            on_progress=on_progress,
        )
    terminal.tell(f"Saved {out}. Next: elastic bench --agents spark,ppo,ppo:{out}")


@app.command()
def tune(
    context: Context,
    out: Out = Path("tuning.json"),
    agents: Annotated[str, Option(metavar="A,B", help="Which to tune.")] = _RULES_AND_OURS,
    trials: Annotated[int, Option(help="For each agent on each workload.")] = 40,
    seeds: Annotated[int, Option(help="Runs a trial.")] = 4,
    sla: Annotated[float, Option(metavar="SHARE", help="The attainment to reach.")] = 0.95,
    workers: options.Workers = None,
    dask: options.Dask = None,
    journal: options.Journal = None,
) -> None:
    """Tune the rules and our agent with equal effort, for --tuning."""
    from elastic import bench as library
    from elastic.commands.sweeps import execution
    from elastic.report import terminal

    setting: _Setting = context.meta["bench"]
    options.check_outputs(out=out)
    with execution(workers, dask, journal) as where:
        found = library.tune(
            setting.workloads(),
            options.names(agents),
            trials=trials,
            seeds=seeds,
            sla=sla,
            terms=setting.terms,
            execution=where,
        )
    library.write_tuning(found, out)
    terminal.tell(f"Saved {out}. Next: elastic bench --tuning {out}, with the same workloads")


def _load_agents(names: list[str]) -> None:
    """Import the user's own, so that `check_outputs` knows their files."""
    from elastic.bench.agents import entrant

    for name in names:
        if ":" in name and not name.startswith("ppo:"):
            entrant(name, None)


def _workloads(
    classes: str | None,
    shifted: bool,
    spec: Path | None,
    source: LogSource | None,
    changes: dict[str, Any],
    profiles: Path,
) -> list["Workload"]:
    from elastic.bench import workload_named, workload_of
    from elastic.bench.workloads import CLASSES, SHIFTED
    from elastic.profiles import ProfileStore
    from elastic.report.replay import warn_about_log
    from elastic.traces import Spec

    names = options.names(classes) if classes else [] if spec or source else CLASSES
    if shifted and not names:
        raise InputError("Only the --classes have --shifted variants. Name some, or drop it.")
    found = [workload_named(name + SHIFTED * shifted, changes) for name in names]
    if spec:
        found.append(
            workload_of(
                Spec.load(spec).changed(changes), spec.name, profiles=ProfileStore(profiles)
            )
        )
    if source:
        log = source.read(profiles)
        warn_about_log([*log.warnings, *log.assumptions], log.skipped_by_reason(), len(log))
        found.append(workload_of(log, Path(log.source).name, hours=changes["hours"]))
    return found
