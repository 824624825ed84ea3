"""Why a cluster's jobs wait, what is wasted, and which change would help most."""

from elastic.audit.auditing import audit
from elastic.audit.findings import (
    Audit,
    Growth,
    JobGroup,
    PreviousPeriod,
    Remedy,
    Retirement,
    Waste,
)
from elastic.audit.purchases import NewType

__all__ = [
    "Audit",
    "Growth",
    "JobGroup",
    "NewType",
    "PreviousPeriod",
    "Remedy",
    "Retirement",
    "Waste",
    "audit",
]
