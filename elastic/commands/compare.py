"""`elastic compare`: policies side by side, or today's cluster against proposed ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from elastic.commands import options
from elastic.commands.log_options import LogSource, reads_a_log
from elastic.common.errors import InputError

# The options that mean nothing in a comparison of clusters.
_ONE_CLUSTER_ONLY = {
    *("policies", "gpus", "gpus_per_node", "target", "elastic_share", "elastic_jobs"),
    *("pausable", "mix", "restart_delay", "seeds", "interval", "admission", "elastic_accounts"),
}


@reads_a_log()
def compare(
    context: Context,
    source: LogSource,
    policies: Annotated[
        str,
        Option("--policies", "--policy", metavar="A,B", help="As replay's --policy takes, or all."),
    ] = "greedy,slurm-elastic",
    baseline: Annotated[
        str, Option(metavar="NAME", help="The policy that stands for today.")
    ] = "slurm",
    gpus: Annotated[
        str | None,
        Option(
            metavar="N,...",
            show_default="from the log",
            help="Today's cluster, then any other sizes to try.",
        ),
    ] = None,
    gpus_per_node: options.GpusPerNode = None,
    cluster: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Today's, as `elastic cluster` writes it. Give a second, to compare the two.",
        ),
    ] = None,
    holds: options.Holds = "logged",
    target: Annotated[
        str,
        Option(
            metavar="METRIC[=TIME]",
            help="What a smaller cluster must meet: avg_jct, p50_jct, p99_jct, avg_wait or "
            "p99_wait, as the baseline has it today, or within a time, as p99_wait=2h.",
        ),
    ] = "avg_jct",
    search: Annotated[bool, Option(help="Find each policy's smallest cluster.")] = True,
    elastic_share: Annotated[
        str | None,
        Option(
            metavar="SHARE,...",
            show_default="0.5,1,0.2, or 1 with --elastic-accounts",
            help="Of the jobs that could be elastic. The first leads.",
        ),
    ] = None,
    elastic_jobs: options.ElasticJobs = "likely",
    elastic_accounts: options.ElasticAccounts = None,
    pausable: options.Pausable = False,
    mix: Annotated[
        str,
        Option(
            metavar="NAME,...",
            help="Profiles for jobs that name none: even, best or worst of the bundled ones, own "
            "for all of yours, or some by name, as a+b. The first leads.",
        ),
    ] = "even,best,worst",
    restart_delay: Annotated[
        str,
        Option(
            metavar="TIME,...",
            help="What a new placement costs: a time, or measured (30 for a profile with none).",
        ),
    ] = "measured,300",
    seeds: Annotated[
        int | None,
        Option(show_default="3, or 1 from 20,000 jobs", help="How many draws to average."),
    ] = None,
    interval: options.Interval = 0.0,
    admission: options.Admission = "queue",
    price: Annotated[
        float | None, Option(metavar="MONEY", show_default="2", help="Of a GPU-hour.")
    ] = None,
    currency: options.Currency = "USD",
    workers: options.Workers = None,
    dask: options.Dask = None,
    journal: options.Journal = None,
    report: options.Report = None,
    user_names: options.UserNames = False,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Say what elastic scheduling or another change would buy a cluster, from its job log."""
    from elastic.common.diagnostics import NOTICE, WARNING
    from elastic.compare import ClusterComparison, Comparison, compare_clusters
    from elastic.compare import compare as compare_policies
    from elastic.report import terminal
    from elastic.report.comparison import print_comparison
    from elastic.report.what_if import print_cluster_comparison
    from elastic.sched.policies import BUILT_IN

    options.load_policies(baseline, *options.parse_names(policies))
    options.check_outputs(report=report)
    found: Comparison | ClusterComparison
    print_text: Callable[[Any], None]
    with options.execution(workers, dask, journal) as where:
        if cluster and len(cluster) > 1:
            _refuse_one_cluster_options(context)
            writer, print_text = "write_cluster_comparison_report", print_cluster_comparison
            found = compare_clusters(
                source.read(profiles),
                *cluster,
                policy=baseline,
                holds=holds,
                price_per_gpu_hour=price,
                profiles=profiles,
                execution=where,
                currency=currency,
            )
        else:
            writer, print_text = "write_comparison_report", print_comparison
            metric, _, limit = target.partition("=")
            shares = None
            if elastic_share is not None:
                shares = options.parse_numbers("--elastic-share", elastic_share)
            found = compare_policies(
                source.read(profiles),
                list(BUILT_IN) if policies == "all" else options.parse_names(policies),
                baseline=baseline,
                gpus=options.parse_counts("--gpus", gpus),
                gpus_per_node=gpus_per_node,
                seeds=seeds,
                elastic_shares=shares,
                mixes=options.parse_names(mix),
                restart_delays_s=[
                    None if one == "measured" else options.parse_seconds("--restart-delay", one)
                    for one in options.parse_names(restart_delay)
                ],
                interval_s=interval,
                admission=admission,
                target=metric.strip().removesuffix("_s") + "_s",
                target_s=options.parse_seconds("--target", limit) if limit else None,
                search=search,
                price_per_gpu_hour=price,
                profiles=profiles,
                execution=where,
                cluster=cluster[0] if cluster else None,
                holds=holds,
                pausable=pausable,
                elastic_jobs=elastic_jobs,
                elastic_accounts=options.parse_names(",".join(elastic_accounts or ())),
                currency=currency,
            )
    # In the terminal, the answer itself has the doubts, and opens with a baseline that misses.
    warnings = [*found.warnings, *found.doubts] if as_json else found.select(NOTICE, WARNING)
    terminal.warn_about_log(warnings, found.skipped_by_reason, found.jobs)
    options.save_report(context, report, writer, found, user_names=user_names)
    terminal.print_result(found, print_text, as_json=as_json)


def _refuse_one_cluster_options(context: Context) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in _ONE_CLUSTER_ONLY and source and source.name == "COMMANDLINE":
            raise InputError(
                f"{option.opts[0]} does not go with a second --cluster, which replays the jobs as "
                "they asked under --baseline. Leave out one or the other."
            )
