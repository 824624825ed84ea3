"""`elastic bench`, with its subcommands `train` and `tune`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Context, Option, Typer

from elastic.commands import options
from elastic.commands.log_options import LogSource, reads_a_log
from elastic.common.errors import InputError

if TYPE_CHECKING:
    from elastic.bench import Terms, Workload

app = Typer(rich_markup_mode=None)

_TUNABLE_AGENTS = "fixed,hpa,spark,planner"
_LogFile = Annotated[
    Path | None, Option("--log", metavar="LOG", help="A real log, as the workload.")
]
_OutFile = Annotated[Path, Option(metavar="FILE", help="Where to save it.")]


class _SharedOptions(NamedTuple):
    """The options given before `train` or `tune`, which those commands take too."""

    load_workloads: Callable[[], list["Workload"]]
    """Called only once the outputs are claimed, so that a clash is refused before a log is read."""
    terms: "Terms"
    reward: Literal["cost", "sla", "utility"]


@app.callback(invoke_without_command=True)
@reads_a_log(_LogFile)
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
    ] = f"{_TUNABLE_AGENTS},ppo",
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
    spec: options.SpecFile = None,
    arrivals: Annotated[
        Literal["poisson", "bursty", "daily", "periodic"] | None, Option(help="Their pattern.")
    ] = None,
    jobs_per_hour: options.JobsPerHour = None,
    size: options.Size = None,
    duration: options.Duration = None,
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
    from elastic.report import terminal
    from elastic.report.leaderboard import failure_warnings, print_leaderboard

    changes = options.spec_changes(hours, arrivals, jobs_per_hour, size, duration)
    if source and (arrivals or jobs_per_hour or size or duration):
        raise InputError("A --log has its own arrivals, sizes and durations. Drop those options.")
    terms = library.Terms(interval, provisioning_delay, 1, max_workers, price)
    load_workloads = partial(_load_workloads, classes, shifted, spec, source, changes, profiles)
    if context.invoked_subcommand:
        context.meta["bench"] = _SharedOptions(load_workloads, terms, reward)
        return

    options.check_outputs(report=report, llm_record=llm_record)
    names, llm = options.parse_names(agents), None
    if llm_url or llm_model or llm_replay:
        prices: Any = tuple(options.parse_numbers("--llm-price", llm_price))
        replies = library.read_replies(llm_replay) if llm_replay else None
        llm = library.LlmSettings(
            llm_url, llm_model, llm_every, llm_timeout, llm_budget, prices, replies
        )
        names.append("llm")
    with options.execution(workers, dask, journal) as where:
        board = library.bench(
            names,
            load_workloads(),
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
    terminal.warn(*failure_warnings(board))
    if llm_record:
        library.write_replies(board.replies, llm_record)
    options.save_report(context, report, "write_bench_report", board)
    terminal.print_result(board, print_leaderboard, as_json=as_json)
    if not board.entries:
        raise library.AgentError("No agent finished all its runs of any workload.")


@app.command()
def train(
    context: Context,
    out: _OutFile = Path("ppo.json"),
    steps: Annotated[int, Option(help="Decisions to learn from.")] = 150_000,
    seed: int = 0,
) -> None:
    """Train a PPO agent, for --agents ppo:FILE."""
    from elastic import bench as library
    from elastic.report import terminal

    shared: _SharedOptions = context.meta["bench"]
    options.check_outputs(out=out)
    with terminal.progress_bar("Steps") as on_progress:
        library.train(
            out,
            shared.load_workloads(),
            steps=steps,
            terms=shared.terms,
            reward=shared.reward,
            seed=seed,
            on_progress=on_progress,
        )
    terminal.tell(f"Saved {out}. Next: elastic bench --agents spark,ppo,ppo:{out}")


@app.command()
def tune(
    context: Context,
    out: _OutFile = Path("tuning.json"),
    agents: Annotated[str, Option(metavar="A,B", help="Which to tune.")] = _TUNABLE_AGENTS,
    trials: Annotated[int, Option(help="For each agent on each workload.")] = 40,
    seeds: Annotated[int, Option(help="Runs a trial.")] = 4,
    sla: Annotated[float, Option(metavar="SHARE", help="The attainment to reach.")] = 0.95,
    workers: options.Workers = None,
    dask: options.Dask = None,
    journal: options.Journal = None,
) -> None:
    """Tune the rules and our agent with equal effort, for --tuning."""
    from elastic import bench as library
    from elastic.report import terminal

    shared: _SharedOptions = context.meta["bench"]
    options.check_outputs(out=out)
    with options.execution(workers, dask, journal) as where:
        tuning = library.tune(
            shared.load_workloads(),
            options.parse_names(agents),
            trials=trials,
            seeds=seeds,
            sla=sla,
            terms=shared.terms,
            execution=where,
        )
    library.write_tuning(tuning, out)
    terminal.tell(f"Saved {out}. Next: elastic bench --tuning {out}, with the same workloads")


def _load_workloads(
    classes: str | None,
    shifted: bool,
    spec: Path | None,
    source: LogSource | None,
    changes: dict[str, Any],
    profiles: Path,
) -> list["Workload"]:
    """The workloads that `--classes`, `--spec` and `--log` give, or else the default classes."""
    from elastic.bench import workload_named, workload_of
    from elastic.bench.workloads import CLASSES, SHIFTED
    from elastic.profiles import ProfileStore
    from elastic.traces import Spec

    default_classes = () if spec or source else CLASSES
    names = options.parse_names(classes) if classes else default_classes
    if shifted and not names:
        raise InputError("Only the --classes have --shifted variants. Name some, or drop it.")
    workloads = [workload_named(name + SHIFTED if shifted else name, changes) for name in names]
    if spec:
        changed = Spec.load(spec).changed(changes)
        workloads.append(workload_of(changed, spec.name, profiles=ProfileStore(profiles)))
    if source:
        log = source.read_and_warn(profiles)
        workloads.append(workload_of(log, Path(log.source).name, hours=changes["hours"]))
    return workloads
