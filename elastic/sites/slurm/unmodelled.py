"""The settings of a Slurm site that change when jobs start, and that no replay follows."""

import re
from collections.abc import Iterable, Iterator, Mapping

from elastic.sites.slurm.sacctmgr import TRES_FIELDS

_UNSET = re.compile(r"|0|[0:]+|none|no|off|\(null\)|n/a|unlimited|all|1\.0*", re.I)
_CONFIG_KEYS = (
    *("PriorityWeightPartition", "PriorityWeightAssoc", "PriorityWeightTRES", "PriorityFlags"),
    *("PrioritySiteFactorPlugin", "PriorityUsageResetPeriod", "PreemptExemptTime"),
    *("bf_max_job_user", "bf_max_job_part", "bf_max_job_assoc", "bf_max_job_start"),
    *("bf_min_age_reserve", "bf_min_prio_reserve", "bf_job_part_count_reserve"),
)
# For each of these keys, the values that are modelled.
_CONFIG_VALUES = {
    "SelectType": "select/cons_(t?res)",
    "TopologyPlugin": "topology/(none|default|flat)",
}
_PARTITION_KEYS = (
    *("OverSubscribe", "ExclusiveUser", "GraceTime", "MaxCPUsPerNode", "LLN", "TRESBillingWeights"),
)
_SACCTMGR_FIELDS = (
    *("GrpTRESMins", "GrpTRESRunMins", "GrpWall", "GrpSubmit", "MaxTRESPerNode", "MaxTRESMins"),
    *("MaxSubmit", "MaxSubmitPU", "MaxSubmitPA", "GraceTime", "PreemptExemptTime", "UsageFactor"),
)
_OTHER_TRES = re.compile(r"(?:^|,)(cpu|mem|node|billing)=")


def unmodelled_settings(
    config: Mapping[str, str],
    partitions: Iterable[Mapping[str, str]],
    sacctmgr_rows: Iterable[Mapping[str, str]],
) -> list[str]:
    """The names of those that are set. Each argument is keyed by Slurm's names in lower case."""
    found = [*_set_among(config, _CONFIG_KEYS), *_suspension(config)]
    for key, modelled in _CONFIG_VALUES.items():
        if not re.fullmatch(f"|{modelled}", value := config.get(key.lower(), "")):
            found.append(f"{key}={value}")
    for partition in partitions:
        found += [*_set_among(partition, _PARTITION_KEYS), *_suspension(partition)]
    for row in sacctmgr_rows:
        found += [*_set_among(row, _SACCTMGR_FIELDS), *_suspension(row)]
        for field in TRES_FIELDS:
            found += [
                f"{field} on {kind}" for kind in _OTHER_TRES.findall(row.get(field.lower(), ""))
            ]
        if "overpartqos" in row.get("flags", "").lower():
            found.append("OverPartQOS")
    return list(dict.fromkeys(found))


def _set_among(values: Mapping[str, str], keys: Iterable[str]) -> Iterator[str]:
    return (key for key in keys if not _UNSET.fullmatch(values.get(key.lower(), "")))


def _suspension(values: Mapping[str, str]) -> list[str]:
    return ["PreemptMode=SUSPEND"] if "suspend" in values.get("preemptmode", "").lower() else []
