"""Cutting a large weight into parts, and giving each row its scale."""

from collections.abc import Iterator

import torch

from . import FP8_BLOCK, ceil_div

_SLICE_WEIGHTS = 2**25
Shape = tuple[int, ...]  # (N, K) or (E, N, K)
Part = tuple[slice, ...]  # of every dimension but K


def _slice_weights(weights: int) -> int:
    return min(_SLICE_WEIGHTS, max(weights // 8, 2**20))


def row_slices(n: int, k: int) -> Iterator[slice]:
    """Ranges of rows, on block borders, that keep temporary tensors to a fraction of a large weight's size."""
    return _ranges(n, FP8_BLOCK * max(1, _slice_weights(n * k) // (FP8_BLOCK * k)))


def parts(shape: Shape) -> Iterator[Part]:
    """row_slices for a weight or a stack. Small experts go several at a time."""
    n, k = shape[-2:]
    if len(shape) == 2:
        return ((rows,) for rows in row_slices(n, k))
    if together := _slice_weights(shape[0] * n * k) // (n * k):
        return ((experts, slice(0, n)) for experts in _ranges(shape[0], together))
    return ((expert, rows) for expert in _ranges(shape[0], 1) for rows in row_slices(n, k))


def _ranges(size: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def per_row(scale: torch.Tensor, shape: Shape) -> torch.Tensor:
    """One value for each row, from one for everything, for each expert, for each half of an expert or for each row."""
    if len(shape) == 2 or scale.numel() == 1:
        return scale.reshape(-1).expand(shape[:-1])
    scale = scale.reshape(shape[0], -1, 1)
    return scale.expand(-1, -1, shape[1] // scale.shape[1]).flatten(1)


def block_grid(n: int, k: int, block: tuple[int, int] = (FP8_BLOCK, FP8_BLOCK)) -> tuple[int, int]:
    return ceil_div(n, block[0]), ceil_div(k, block[1])


def rows_of_blocks(scales: torch.Tensor, shape: Shape, block: tuple[int, int], part: Part) -> torch.Tensor:
    """The block scales of each of a part's rows."""
    blocks = torch.arange(part[-1].start, part[-1].stop, device=scales.device) // block[0]
    return scales.reshape(*shape[:-2], *block_grid(shape[-2], shape[-1], block))[part[:-1]][..., blocks, :]


def per_weight(values: torch.Tensor, width: int, k: int) -> torch.Tensor:
    """Broadcasts to k columns, from a value for every `width` of them or for the whole row."""
    return values.repeat_interleave(width, -1)[..., :k] if width else values
