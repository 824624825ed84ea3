"""What `estimate` answers: the layouts that fit, with time and cost, and those that do not."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from elastic.common.diagnostics import Diagnosed
from elastic.estimate.estimator import Estimator
from elastic.estimate.memory import MemoryParts
from elastic.estimate.run_table import run_columns
from elastic.estimate.runs import Runs
from elastic.estimate.search import TIGHT_SHARE, Candidate, Framework, Job
from elastic.estimate.step_time import StepParts
from elastic.fit.advice import Goal
from elastic.fit.choices import Estimate
from elastic.profiles.gpu_types import GpuType
from elastic.profiles.parallel import ParallelConfig


@dataclass(frozen=True, eq=False)
class Layout:
    """One way of running the whole job. Every figure is estimated."""

    framework: Framework
    config: ParallelConfig
    run: Runs
    """The same, with the model and the stack, as the estimator takes it."""
    step_s: Estimate
    time_s: Estimate
    cost: Estimate
    mfu: float
    usable_bytes: float
    """What tensors may take of one GPU, with room left for the allocator."""
    step_parts: StepParts
    memory_parts: MemoryParts

    @classmethod
    def of(cls, candidate: Candidate, steps: int, price_per_gpu_hour: float) -> "Layout":
        """The layout that a search found, for a job of so many steps."""
        estimates, row, config = candidate.estimates, candidate.row, candidate.config
        run = candidate.runs.take(slice(row, row + 1))
        ends_s = estimates.step_time, estimates.low, estimates.high
        step_s = Estimate(*(float(end_s[row]) for end_s in ends_s))
        return cls(
            framework=candidate.framework,
            config=config,
            run=run,
            step_s=step_s,
            time_s=step_s.times(steps),
            cost=step_s.times(steps * config.gpus * price_per_gpu_hour / 3600),
            mfu=run.gpu.mfu(float(run.model_flops()[0]) / step_s.value, config.gpus),
            usable_bytes=float(estimates.usable_bytes[row]),
            step_parts=StepParts(*(float(part[row]) for part in estimates.step_parts)),
            memory_parts=MemoryParts(*(float(part[row]) for part in estimates.memory_parts)),
        )

    @property
    def gpu(self) -> GpuType:
        return self.run.gpu

    @property
    def peak_memory_bytes(self) -> int:
        return round(float(self.memory_parts.total_bytes))

    @property
    def is_tight(self) -> bool:
        """Whether it is so near to the memory's limit that it may run out after all."""
        return self.peak_memory_bytes > TIGHT_SHARE * self.usable_bytes

    def summary(self, model: str) -> dict[str, Any]:
        """The layout as a row of a run table, with what is estimated of it."""
        fits = self.peak_memory_bytes <= self.usable_bytes
        return {
            "model": model,
            **run_columns(self.run, 0),
            "step_time": self.step_s.value,
            "low": self.step_s.low,
            "high": self.step_s.high,
            "peak_memory_bytes": self.peak_memory_bytes,
            "fits": fits,
            "status": "ok" if fits else "oom",
            "stack": self.framework,
            "usable_bytes": round(self.usable_bytes),
            "mfu": self.mfu,
            "time_s": vars(self.time_s),
            "cost": vars(self.cost),
            "step_parts_s": self.step_parts._asdict(),
            "memory_parts_bytes": self.memory_parts._asdict(),
        }


class Remedy(NamedTuple):
    """A change that would make a job fit, by itself."""

    kind: Literal["gpus", "fused_loss", "pure_bf16", "seq_len", "lora", "qlora"]
    value: int | None = None
    """The count of GPUs, the length, or LoRA's rank."""


class Misfit(NamedTuple):
    """A count of GPUs on which no layout fits."""

    smallest: Layout
    """The layout that needs least memory."""
    remedies: list[Remedy]


@dataclass(frozen=True, kw_only=True)
class TrainingEstimate(Diagnosed):
    """The answer of `estimate`, with its `assumptions`, `doubts` and `warnings`."""

    job: Job
    tokens: float
    steps: int
    prices: dict[str, float]
    """The price of a GPU-hour, by type."""
    currency: str
    goal: Goal
    layouts: list[Layout]
    """The best few that fit on each count, with the recommended one first. It may be empty."""
    misfits: list[Misfit]
    estimator: Estimator

    @property
    def meets_goal(self) -> bool:
        """Whether the first layout is estimated to keep to the deadline and the budget."""
        if not self.layouts:
            return False
        return self.goal.shortfall_of(self.layouts[0].time_s.value, self.layouts[0].cost.value) <= 1

    @property
    def best_by_count(self) -> list[Layout]:
        """The first layout for each type and count of GPUs, by type and then from the fewest."""
        best = {(one.gpu.name, one.config.gpus): one for one in reversed(self.layouts)}
        types = list(self.prices)
        return sorted(best.values(), key=lambda one: (types.index(one.gpu.name), one.config.gpus))

    def summary(self) -> dict[str, Any]:
        """What `elastic estimate --json` prints."""
        job, model = self.job, self.job.model
        misfits = [
            smallest.summary(model.name) | {"remedies": [one._asdict() for one in remedies]}
            for smallest, remedies in self.misfits
        ]
        return {
            "basis": "estimated",
            "model": model.name,
            "model_type": model.model_type,
            "parameters": model.parameters,
            "seq_len": job.seq_len,
            "batch": job.batch,
            "tokens": self.tokens,
            "steps": self.steps,
            "prices": self.prices,
            "currency": self.currency,
            "meets_goal": self.meets_goal,
            "layouts": [layout.summary(model.name) for layout in self.layouts],
            "misfits": misfits,
            **{name: getattr(self, name) for name in ("assumptions", "doubts", "warnings")},
        }
