"""`ParallelConfig`: how a training job is laid out over its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from elastic.common.errors import InputError

Numbers: TypeAlias = Any
"""One number, or an array of them. Arrays broadcast against each other."""
ShardingStage: TypeAlias = Literal["zero1", "zero2", "fsdp"]
Checkpointing: TypeAlias = Literal["none", "selective", "full"]


@dataclass(frozen=True, order=True)
class ParallelConfig:
    """One way of running a job, or many if the counts are arrays.

    The defaults are plain data parallelism, in which every GPU holds the whole model.
    """

    gpus: Numbers
    """The GPUs of all the nodes together."""
    nodes: Numbers
    local_batch: Numbers
    """The samples that one replica takes in one pass, also known as the micro-batch."""
    accumulation: Numbers = 1
    """The passes, forward and backward, in one step of the optimizer."""
    tp: Numbers = 1
    """The degree of tensor parallelism: the GPUs that share each layer."""
    pp: Numbers = 1
    """The degree of pipeline parallelism: the stages that the layers are divided into."""
    sharding: Literal["none"] | ShardingStage = "none"
    """What the replicas divide among them: optimizer state, gradients too, or weights too."""
    checkpointing: Checkpointing = "none"
    """Which activations are computed again in the backward pass, and not kept."""

    @property
    def gpus_per_node(self) -> Numbers:
        """The mean over the nodes, so it need not be whole."""
        return self.gpus / self.nodes

    @property
    def replicas(self) -> Numbers:
        """The copies of the model, each of which trains on its own samples."""
        return self.gpus // (self.tp * self.pp)

    @property
    def as_replicas(self) -> Self:
        """The same job as its gradients' exchange sees it, with each replica as one GPU."""
        if not np.count_nonzero(self.tp * self.pp != 1):
            return self
        replicas = np.maximum(self.gpus / (self.tp * self.pp), 1)
        return replace(self, gpus=replicas, nodes=np.minimum(self.nodes, replicas), tp=1, pp=1)

    @property
    def batch_per_gpu(self) -> Numbers:
        """One GPU's share of the work of a pass, in samples."""
        return self.local_batch / (self.tp * self.pp)

    @property
    def global_batch(self) -> Numbers:
        """The samples of one step, over all the replicas and passes."""
        return self.replicas * self.local_batch * self.accumulation

    @property
    def syncs_every_pass(self) -> bool:
        """Whether each pass communicates. Whole gradients can wait for a step's last pass."""
        return self.sharding in ("zero2", "fsdp")

    def accumulated_step_s(
        self, pass_s: Numbers, sync_s: Numbers, optimizer_s: Numbers = 0.0
    ) -> Numbers:
        """The time of a step, from a step of one pass with its communication and its optimizer."""
        if self.syncs_every_pass:
            return self.accumulation * pass_s - (self.accumulation - 1) * optimizer_s
        return pass_s + (self.accumulation - 1) * (pass_s - sync_s - optimizer_s)

    def accumulated_sync_s(self, sync_s: Numbers) -> Numbers:
        """The communication in a step, from that in a step of one pass."""
        return self.accumulation * sync_s if self.syncs_every_pass else sync_s

    def flattened(self) -> Self:
        """These configurations as rows: flat arrays of floats, all of one length.

        `accumulation`, `tp` and `pp` stay as they are where they are one `int`.

        Raises:
            InputError: If the GPUs, nodes or local batch of any row are impossible.
        """
        fields = dict(vars(self))
        varying = [name for name in ("accumulation", "tp", "pp") if type(fields[name]) is not int]
        names = ["gpus", "nodes", "local_batch", *varying]
        arrays = np.broadcast_arrays(*[np.asarray(fields[name], dtype=float) for name in names])
        for name, array in zip(names, arrays, strict=True):
            fields[name] = array.ravel()
        rows = type(self)(**fields)
        is_valid = (rows.nodes >= 1) & (rows.gpus >= rows.nodes) & (rows.local_batch >= 1)
        if not (is_valid & np.isfinite(rows.gpus + rows.local_batch)).all():
            raise InputError(
                "gpus, nodes and local_batch must be at least 1, and nodes at most gpus."
            )
        return rows

    def take(self, rows: Any) -> Self:
        """Some rows of a flattened configuration, chosen by a mask, indices or a slice."""
        arrays = {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        taken = {name: array[rows] for name, array in arrays.items()}
        return type(self)(**vars(self) | taken)  # quicker than `replace`, in a replay's inner loop

    @classmethod
    def stack(cls, configs: Sequence[Self]) -> Self:
        """Single configurations as rows. They may differ in GPUs, nodes, local batch and `tp`."""
        rows = [(one.gpus, one.nodes, one.local_batch, one.tp) for one in configs]
        gpus, nodes, local_batch, tp = np.array(rows, dtype=float).T
        return replace(configs[0], gpus=gpus, nodes=nodes, local_batch=local_batch, tp=tp)
