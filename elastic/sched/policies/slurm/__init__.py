"""A model of how Slurm schedules: a priority, a main pass, and backfilling on time limits.

`pending` keeps the waiting jobs in order, with the help of `fair_share`. `scheduler` has the two
passes over them, `timer` says when each is due, and `reservations` has the plans that backfilling
makes. `lending` gives idle GPUs to elastic jobs under `slurm-elastic`, and `loans` takes them back.
"""

from pydantic import ValidationError

from elastic.common.errors import InputError
from elastic.common.records import first_error
from elastic.sched.cluster import Cluster
from elastic.sched.policies.slurm.scheduler import Scheduler
from elastic.sched.policy import Policy
from elastic.sites.slurm.settings import SlurmSettings


class Slurm(Policy):
    """Runs jobs as they asked, by priority and within limits, and backfills on their time limits.

    Its parameters are those of `SlurmSettings`. One that is not given is the cluster file's, or
    else Slurm's default. It is told a job's run time only where the log has no time limit.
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
        requeue_delay_s: float | None = None,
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
        arguments = locals()
        given = [name for name in SlurmSettings.model_fields if arguments.get(name) is not None]
        self._given = {name: arguments[name] for name in given}
        try:
            SlurmSettings(**self._given)
        except ValidationError as error:
            raise InputError("slurm's {} is wrong. {}.".format(*first_error(error))) from None
        self._scheduler: Scheduler | None = None

    def schedule(self, cluster: Cluster) -> None:
        self.scheduler_for(cluster).schedule(cluster)

    def scheduler_for(self, cluster: Cluster) -> Scheduler:
        """The object that keeps this policy's state, which is made in the first round."""
        if self._scheduler is None:
            settings = SlurmSettings(**{**cluster.spec.slurm, **self._given})
            self._scheduler = Scheduler(cluster, settings)
        return self._scheduler
