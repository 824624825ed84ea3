"""An autoscaling benchmark on the replay engine, after BatchBench (arXiv 2605.12272)."""

from elastic.bench.agents import write_tuning
from elastic.bench.agents.llm.settings import LlmSettings, read_replies, write_replies
from elastic.bench.benchmarking import bench
from elastic.bench.episode import Episode
from elastic.bench.interface import Action, Agent, AgentError, JobView, Moment, Observation, Terms
from elastic.bench.leaderboard import Entry, Leaderboard, Verdict, Versus
from elastic.bench.statistics import Estimate
from elastic.bench.training import train
from elastic.bench.tuning import tune
from elastic.bench.workloads import Workload, workload_named, workload_of

__all__ = [
    "Action",
    "Agent",
    "AgentError",
    "Entry",
    "Episode",
    "Estimate",
    "JobView",
    "Leaderboard",
    "LlmSettings",
    "Moment",
    "Observation",
    "Terms",
    "Verdict",
    "Versus",
    "Workload",
    "bench",
    "read_replies",
    "train",
    "tune",
    "workload_named",
    "workload_of",
    "write_replies",
    "write_tuning",
]
