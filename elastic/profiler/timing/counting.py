"""Counting the samples and the real tokens in a batch, whatever its layout."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TOKEN_KEYS = ("input_ids", "src_tokens", "tokens", "token_ids", "ids", "idx")
_BOUNDARY_KEYS = ("cu_seqlens", "cu_seq_lens_q", "cu_seqlens_q")
# Whether a position that is set in the mask is a real token.
_MASK_KEYS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}
_TOKEN_TYPES = (torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)
_LEAST_PADDING_RUN = 3


class BatchSize(NamedTuple):
    """What one batch holds. A count is a tensor where reading it now would wait for the device."""

    samples: Any
    positions: float = 0
    """The places for tokens, padding included. It is 0 if the batch is not of tokens."""
    tokens: Any = 0

    def read(self) -> tuple[float, float, float]:
        """The three counts as numbers. This may wait for the device."""
        return float(self.samples), float(self.positions), float(self.tokens)


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """The tensors in nested containers. PyTorch's pytree would miss those in a `BatchEncoding`."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)


def first_tensor(batch: Any) -> Tensor | None:
    """The tensor that stands for a batch: its tokens, or else its first that has a dimension."""
    named = _named_tensor(batch, _TOKEN_KEYS)
    return named if named is not None else next((t for t in tensors_in(batch) if t.ndim), None)


def size_of(batch: Any, samples: int | None = None) -> BatchSize | None:
    """Count a batch, or return None if it shows no size. `samples` is what its sampler drew."""
    if parts := _token_parts(batch):
        sizes = list(filter(None, (size_of(part, samples) for part in parts)))
        positions, tokens = sum(one.positions for one in sizes), sum(one.tokens for one in sizes)
        return BatchSize(sizes[0].samples, positions, tokens)
    first = first_tensor(batch)
    if first is None:
        return BatchSize(samples) if samples else None
    if first.is_nested:
        tokens = first.values().numel() if first.dtype in _TOKEN_TYPES else 0
        return BatchSize(samples or first.size(0), tokens, tokens)
    is_named = _named_tensor(batch, _TOKEN_KEYS) is not None
    if first.dtype not in _TOKEN_TYPES or not (is_named or first.ndim == 2) or not first.numel():
        return BatchSize(samples or len(first))
    if first.ndim == 2 and first.shape[1] == samples != first.shape[0]:  # time comes first
        first = first.T
    rows = first.reshape(-1, first.shape[-1])
    return BatchSize(samples or _sequences(batch, rows), rows.numel(), _real_tokens(batch, rows))


def _token_parts(batch: Any) -> list[dict[str, Any]]:
    """Where each sample has several sequences, as in `chosen_input_ids`, a batch of each kind."""
    if not isinstance(batch, Mapping) or "input_ids" in batch:
        return []
    return [
        {"input_ids": ids, "attention_mask": batch.get(key.replace("input_ids", "attention_mask"))}
        for key, ids in batch.items()
        if str(key).endswith("_input_ids") and isinstance(ids, Tensor) and ids.ndim
    ]


def _sequences(batch: Any, rows: Tensor) -> Any:
    """One for each row, unless the batch is a single row of sequences that lie end to end."""
    if len(rows) == 1:
        if (boundaries := _named_tensor(batch, _BOUNDARY_KEYS)) is not None:
            return boundaries.numel() - 1
        if (positions := _named_tensor(batch, ("position_ids", "positions"))) is not None:
            return 1 + (positions.flatten().diff() <= 0).sum()
    return len(rows)


def _real_tokens(batch: Any, rows: Tensor) -> Any:
    """The tokens that are not padding, by the batch's mask if it has one."""
    for key, is_real in _MASK_KEYS.items():
        mask = _named_tensor(batch, (key,))
        if mask is not None and mask.numel() == rows.numel() and not mask.is_floating_point():
            count = mask.count_nonzero()
            return count if is_real else rows.numel() - count
    if type(rows) is not Tensor:  # such as a DTensor, whose arithmetic would communicate
        return rows.numel()
    return rows.numel() - _padding(rows.long())


def _padding(rows: Tensor) -> Tensor:
    """The positions at the starts and the ends of the rows that hold the pad token.

    That token is the one with the longest run there. There is none if that run is short, or the
    token is as common elsewhere, as in text. Nor is a whole row of made-up data.
    """
    sides = torch.stack([rows, rows.flip(1)])
    outermost = sides[..., 0]
    runs = (sides == outermost[..., None]).cumprod(2).sum(2)
    pad = outermost.flatten()[runs.flatten().argmax(0, keepdim=True)]
    runs = runs * (outermost == pad)
    longest = runs.amax(1, keepdim=True)
    is_padded_side = (longest >= _LEAST_PADDING_RUN) & (longest < rows.shape[1])
    padding = (runs * is_padded_side).sum()
    return padding * (2 * padding > (rows == pad).sum())


def _named_tensor(batch: Any, keys: tuple[str, ...]) -> Tensor | None:
    """The first tensor that has one of these keys, in the batch or in a mapping within it."""
    if isinstance(batch, Mapping):
        for key in keys:
            if isinstance(value := batch.get(key), Tensor) and value.ndim:
                return value
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        for part in batch:
            is_container = isinstance(part, Mapping | list | tuple)
            if is_container and (found := _named_tensor(part, keys)) is not None:
                return found
    return None
