"""`elastic audit`: why a cluster's jobs wait, what is wasted, and what to change."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

from typer import Argument, Context, Option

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
    more_logs: Annotated[
        list[Path] | None, Argument(metavar="[LOG...]", help="More logs of the same cluster.")
    ] = None,
    start: Annotated[
        str | None,
        Option(
            "--from", metavar="DATE", show_default="the export's", help="The period's first day."
        ),
    ] = None,
    end: Annotated[
        str | None,
        Option("--to", metavar="DATE", show_default="the export's", help="The day after its last."),
    ] = None,
    growth: Annotated[
        str | None, Option(metavar="SHARE", help="Plan for so much more demand, as 30%.")
    ] = None,
    target: Annotated[
        str,
        Option(
            metavar="METRIC[=TIME]",
            help="What a purchase for --growth must keep: avg_wait or a percentile, as it is today "
            "or within a time, as p90_wait=1h.",
        ),
    ] = "avg_wait",
    gpu_util: Annotated[
        Path | None, Option(metavar="FILE", help="A CSV of job_id and gpu_util, from monitoring.")
    ] = None,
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
    currency: options.Currency = "USD",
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
    from elastic.report.audit.tables import print_audit

    options.check_outputs(report=report)
    prices = options.parse_prices(price, "a100=1.8")
    buy_gpus = options.parse_counts("--buy", buy) or ()
    new_types = list(map(_new_type, new_type or ()))
    metric, _, limit = target.partition("=")
    if growth and "%" not in growth and (options.parse_share("--growth", growth) or 0) > 1:
        raise InputError(f"--growth {growth} is ambiguous. Write it with its sign, as 30%.")
    with options.execution(workers, dask, journal) as where:
        found = run_audit(
            [source.read(profiles, log) for log in (source.log, *(more_logs or ()))],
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
            start=_moment("--from", start, source.timezone),
            end=_moment("--to", end, source.timezone),
            growth=options.parse_share("--growth", growth),
            target=metric.strip().removesuffix("_s") + "_s",
            target_s=options.parse_seconds("--target", limit) if limit else None,
            gpu_util=gpu_util,
            currency=currency,
        )
    # In the terminal, the answer itself has every warning but the notices.
    warnings = [*found.doubts, *found.warnings] if as_json else sentences(found.select(NOTICE))
    terminal.warn(*dict.fromkeys(warnings))
    options.save_report(context, report, "write_audit_report", found, user_names=user_names)
    terminal.print_result(found, print_audit, as_json=as_json)


def _moment(option: str, text: str | None, timezone: str | None) -> datetime | float | None:
    """Parse a date, a month, or a time on a log's own clock."""
    if text is None:
        return None
    if re.match(r"\d{4}[-/]", text := text.strip()):
        iso = text.replace("/", "-") + ("-01" if len(text) == len("2026-03") else "")
        with suppress(ValueError):
            moment = datetime.fromisoformat(iso)
            return moment.replace(tzinfo=moment.tzinfo or ZoneInfo(timezone or "UTC"))
    else:
        with suppress(InputError):
            return options.parse_seconds(option, text)
    raise InputError(f"{option} {text} is not a date. Write it as 2026-03-01.")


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
