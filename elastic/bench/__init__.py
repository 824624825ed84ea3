"""An autoscaling benchmark on the replay engine, after BatchBench (arXiv 2605.12272).

`workloads` draws jobs, which are chains of `stages`. An `episode` simulates them while one of the
`agents` sizes the cluster, and `metrics` and `interpretability` measure it. `runs` does that in a
worker process. `benchmark` asks for every run, and `leaderboard` ranks the results.
"""

from elastic.bench.agents.llm import LlmSettings, read_replies, write_replies
from elastic.bench.benchmark import bench
from elastic.bench.episode import Episode
from elastic.bench.interface import Action, Agent, AgentError, JobView, Moment, Observation, Terms
from elastic.bench.leaderboard import Entry, Estimate, Leaderboard, Verdict, Versus
from elastic.bench.training import train
from elastic.bench.tuning import tune, write_tuning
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
