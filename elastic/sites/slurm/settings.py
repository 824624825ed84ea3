"""The parameters of the `slurm` policy. They are slurm.conf's, with its defaults."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_Weight = Annotated[float, Field(ge=0, le=2**32)]
_Time = Annotated[float, Field(ge=0, le=1e10)]
_DAY_S = 86_400.0


class SlurmSettings(BaseModel):
    """How Slurm orders and backfills its queue. Each field is named for a key of slurm.conf."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    backfill: bool = True
    """Whether SchedulerType is sched/backfill, and not sched/builtin."""
    batch_sched_delay_s: _Time = 0.0
    """Slurm's default is 3, which matters only to jobs of seconds. With 0, jobs start at once."""
    requeue_delay_s: _Time = 0.0
    """How long a preempted job must wait to be eligible again. A real Slurm's is two minutes."""
    bf_interval_s: _Time = 30.0
    bf_window_s: _Time = _DAY_S
    bf_max_job_test: Annotated[int, Field(ge=1, le=10**6)] = 500
    priority_weight_age: _Weight = 0
    priority_weight_fairshare: _Weight = 0
    priority_weight_job_size: _Weight = 0
    priority_weight_qos: _Weight = 0
    priority_favor_small: bool = False
    priority_max_age_s: _Time = 7 * _DAY_S
    priority_decay_half_life_s: _Time = 7 * _DAY_S
    """With 0, past usage never decays."""
    priority_calc_period_s: _Time = 300.0
    shares: dict[str, _Weight] = {}
    """The fair shares of each account, and of each user as `account/user`. The default is 1."""
    parents: dict[str, str] = {}
    """The account above each one that is not just below the root."""
    qos_priorities: dict[str, _Weight] = {}
