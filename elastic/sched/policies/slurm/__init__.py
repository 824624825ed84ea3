"""A model of how Slurm schedules: a priority, a main pass, and backfilling on time limits."""

from elastic.sched.policies.slurm.policy import Slurm

__all__ = ["Slurm"]
