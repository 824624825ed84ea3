"""Why a cluster's jobs wait, what is wasted, and which change would help most."""

from elastic.audit.auditing import audit
from elastic.audit.findings import Audit, JobGroup, Remedy, Retirement, Waste
from elastic.audit.proposals import NewType

__all__ = ["Audit", "JobGroup", "NewType", "Remedy", "Retirement", "Waste", "audit"]
