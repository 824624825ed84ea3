"""`elastic audit`: why a cluster's jobs wait, what is wasted, and what to change."""

from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from elastic.commands import options
from elastic.commands.log_options import LogSource, reads_a_log
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.errors import InputError

if TYPE_CHECKING:
    from elastic.audit import NewType

_EXAMPLE = "b200:speed=2.5,price=6"


@reads_a_log()
def audit(
    context: Context,
    source: LogSource,
    cluster: options.ClusterFile = None,
    gpus: options.GpusInPools = None,
    gpus_per_node: options.GpusPerNode = None,
    changes: Annotated[
        bool, Option(help="Replay the log with each change that might help.")
    ] = True,
    holds: options.Holds = "logged",
    price: Annotated[
        list[str] | None,
        Option(
            metavar="[POOL=]MONEY",
            show_default="the cluster file's, or 2",
            help="Of a GPU-hour, by pool, type or partition. Repeatable.",
        ),
    ] = None,
    buy: Annotated[
        str | None,
        Option(metavar="N,...", show_default="two sizes", help="How many more GPUs to try."),
    ] = None,
    new_type: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:speed=X,price=Y",
            help="Try buying this type too. It may have gpus_per_node=N. Repeatable.",
        ),
    ] = None,
    workers: options.Workers = None,
    dask: options.Dask = None,
    journal: options.Journal = None,
    report: options.Report = None,
    user_names: options.UserNames = False,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Say why a cluster's jobs wait, what is wasted, and what to change."""
    from elastic.audit import audit as run_audit
    from elastic.common.diagnostics import NOTICE, sentences
    from elastic.report import terminal
    from elastic.report.audit import print_audit

    options.check_outputs(report=report)
    prices = options.parse_prices(price, "a100=1.8")
    buy_gpus = options.parse_counts("--buy", buy) or ()
    new_types = list(map(_new_type, new_type or ()))
    with options.execution(workers, dask, journal) as where:
        found = run_audit(
            source.read(profiles),
            cluster=cluster,
            gpus=gpus,
            gpus_per_node=gpus_per_node,
            tries_changes=changes,
            holds=holds,
            prices=prices,
            buy_gpus=buy_gpus,
            new_types=new_types,
            profiles=profiles,
            execution=where,
        )
    # In the terminal, the answer itself has every warning but the notices.
    warnings = [*found.doubts, *found.warnings] if as_json else sentences(found.select(NOTICE))
    terminal.warn(*dict.fromkeys(warnings))
    options.save_report(context, report, "write_audit_report", found, user_names=user_names)
    terminal.print_result(found, print_audit, as_json=as_json)


def _new_type(text: str) -> "NewType":
    """Parse one --new-type."""
    from elastic.audit import NewType

    name, _, rest = text.rpartition(":")
    given = options.parse_pairs("--new-type", [rest] if name else [], _EXAMPLE)
    per_node = given.pop("gpus_per_node", str(GPUS_PER_NODE))
    if given.keys() != {"speed", "price"} or not per_node.isdecimal():
        raise InputError(f"--new-type {text} needs a speed and a price. Write it as {_EXAMPLE}.")
    speed = options.parse_number(f"--new-type {name}:speed=", given["speed"])
    price = options.parse_number(f"--new-type {name}:price=", given["price"])
    return NewType(name.strip(), speed, price, int(per_node))
