"""The `slurm` policy. `Passes` does its work."""

from pydantic import ValidationError

from elastic.common.errors import InputError
from elastic.common.records import first_error
from elastic.sched.cluster import Cluster
from elastic.sched.policies.slurm.passes import Passes
from elastic.sched.policy import Policy
from elastic.sites.slurm.settings import SlurmSettings


class Slurm(Policy):
    """A parameter that is not given is the cluster file's, or else Slurm's default.

    It is told a job's run time only to stand in for a time limit that the log lacks.
    """

    knows_lengths = event_driven = True
    resizes_jobs = False
    plans_on_time_limits = True
    default_holds = "logged"
    pool_router = None

    def __init__(
        self,
        *,
        backfill: bool | None = None,
        batch_sched_delay_s: float | None = None,
        bf_interval_s: float | None = None,
        bf_window_s: float | None = None,
        bf_max_job_test: int | None = None,
        priority_weight_age: float | None = None,
        priority_weight_fairshare: float | None = None,
        priority_weight_job_size: float | None = None,
        priority_weight_qos: float | None = None,
        priority_favor_small: bool | None = None,
        priority_max_age_s: float | None = None,
        priority_decay_half_life_s: float | None = None,
        priority_calc_period_s: float | None = None,
    ) -> None:
        given = locals()
        self._given = {k: given[k] for k in SlurmSettings.model_fields if given.get(k) is not None}
        try:
            SlurmSettings(**self._given)
        except ValidationError as error:
            raise InputError("slurm's {} is wrong. {}.".format(*first_error(error))) from None
        self._passes: Passes | None = None

    def schedule(self, cluster: Cluster) -> None:
        if self._passes is None:
            self._passes = Passes(cluster, SlurmSettings(**{**cluster.spec.slurm, **self._given}))
        self._passes.round(cluster)
