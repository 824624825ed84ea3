"""The options that describe a generated workload, for `generate` and `bench`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

_FORMS = "As 8, lognormal:median=8,sigma=1, uniform:low=1,high=9 or choice:values=1/2/4."

SpecFile = Annotated[Path | None, Option(metavar="FILE", help="A workload's parameters, as TOML.")]
JobsPerHour = Annotated[float | None, Option(help="The mean rate of arrivals.")]
Size = Annotated[str | None, Option(metavar="DISTRIBUTION", help=f"Of a job's workers. {_FORMS}")]
Duration = Annotated[str | None, Option(metavar="DISTRIBUTION", help="Of its seconds, likewise.")]


def changes(
    hours: float | None,
    pattern: str | None,
    jobs_per_hour: float | None,
    size: str | None,
    duration: str | None,
) -> dict[str, Any]:
    """The values of these options, in the form that `Spec.changed` takes."""
    arrivals = {"pattern": pattern, "jobs_per_hour": jobs_per_hour}
    return {"hours": hours, "arrivals": arrivals, "size": size, "duration": duration}
