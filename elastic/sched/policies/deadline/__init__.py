"""Admitting jobs by their deadlines, after ElasticFlow (Gu et al., ASPLOS 2023)."""

from elastic.sched.policies.deadline.policy import Deadline

__all__ = ["Deadline"]
