"""Fusing and cutting weights in a checkpoint's layout. Every weight keeps its exact value."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, overload

import torch
from torch import Tensor

from .autocast import without_autocast
from .checkpoint import parse
from .formats import ceil_div, get_format, refined
from .formats.checks import spelled
from .formats.codec import Checkpoint, Shard, ShardWithZeroPoint, codec_of
from .formats.parts import block_grid, per_row
from .packed import Scale

GivenShard = Sequence[Scale | None]


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts a layer's name in front of complaints about its tensors."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not name:
            raise
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None


def halves_apart(stack: Tensor) -> Tensor:
    """For [E, 2I, ...] whose gate rows and up rows take turns: the gate's rows, and then up's."""
    return torch.unflatten(stack, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def halves_interleaved(stack: Tensor) -> Tensor:
    """The inverse of halves_apart."""
    return torch.unflatten(stack, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


@overload
def fuse_shards(  # type: ignore[overload-overlap]
    shards: Sequence[ShardWithZeroPoint], format: str, *, name: str = ""
) -> ShardWithZeroPoint: ...
@overload
def fuse_shards(shards: Sequence[GivenShard], format: str = "nvfp4", *, name: str = "") -> Shard: ...
def fuse_shards(shards: Sequence[GivenShard], format: str = "nvfp4", *, name: str = "") -> Shard | ShardWithZeroPoint:
    """Joins the rows of weights that share an input, such as q, k and v. Each row keeps its own shard's scales.

    A shard, and the result, is (weight, weight_scale, global_scale) as pack_weight takes them, for a weight or a stack
    of experts. A zero_point comes fourth. Errors start with `name`.
    """
    with naming(name):
        if not isinstance(shards, list | tuple) or not shards:
            raise ValueError("shards must be a list of one or more (weight, weight_scale, global_scale)")
        parts = []
        for index, shard in enumerate(shards):
            with naming(f"shard {index}"):
                parts.append(_parse(shard, format))
        if all(each.format.has_block_scales for each in parts):
            heights = [each.format.block[0] for each in parts] + [each.shape[-2] for each in parts[:-1]]
            parts = [_refined(each, heights, [other.format.block[1] for other in parts]) for each in parts]
        if len({(*each.shape[:-2], each.shape[-1], each.format.block, each.weight.device) for each in parts}) > 1:
            listed = ", ".join(f"{spelled(each.shape)} {each.format.name} on {each.weight.device}" for each in parts)
            raise ValueError(f"shards may differ only in N, but they are {listed}")
        if len({each.global_scale is None for each in parts}) > 1:
            raise ValueError("some shards have a global_scale and others lack it")
        if len({each.zero_point is None for each in parts}) > 1:
            raise ValueError("some shards have a zero_point and others lack it")
        for index, each in enumerate(parts[:-1]):
            if (rows := each.shape[-2]) % (block := _block(each, "N")):
                raise ValueError(f"shard {index} has {rows} rows and so ends inside a scale block of {block}")
        return _join([_spread(each) for each in parts], len(parts[0].shape) - 2).all_tensors()


@overload
def cut_shard(
    whole: ShardWithZeroPoint, format: str, *, dim: int, rank: int, ranks: int, **options: Any
) -> ShardWithZeroPoint: ...
@overload
def cut_shard(
    whole: GivenShard, format: str = "nvfp4", *, dim: int, rank: int, ranks: int, **options: Any
) -> Shard: ...
def cut_shard(  # type: ignore[misc]
    whole: GivenShard,
    format: str = "nvfp4",
    *,
    dim: int,
    rank: int,
    ranks: int,
    sections: Sequence[int] | None = None,
    name: str = "",
) -> Shard | ShardWithZeroPoint:
    """One rank's part of (weight, weight_scale, global_scale), cut along `dim` of [N, K] or [E, N, K].

    `sections` are the sizes of what was fused along that dimension, such as gate and up; each is cut on its own. The
    result shares no memory with the whole. A zero_point comes fourth. Errors start with `name`.
    """
    with naming(name):
        stored = _spread(_parse(whole, format))
        dims = len(stored.shape)
        if type(dim) is not int or not -dims <= dim < dims:
            raise ValueError(
                f"dim must be from {-dims} to {dims - 1} for a {spelled(stored.shape)} weight, not {dim!r}"
            )
        if type(ranks) is not int or type(rank) is not int or not 0 <= rank < ranks:
            raise ValueError(f"rank must be an integer from 0 to ranks - 1, not {rank!r} of {ranks!r}")
        dim %= dims
        axis, size = "ENK"[dim - dims], stored.shape[dim]
        sizes = [size] if sections is None else list(sections)
        if not all(type(each) is int and each > 0 for each in sizes) or sum(sizes) != size:
            raise ValueError(f"sections must be positive integers that add up to {axis} = {size}, not {sections!r}")
        if stored.format.has_block_scales and axis != "E":
            places = [*accumulate(sizes[:-1]), *(length // ranks for length in sizes if ranks > 1)]
            stored = _refined(stored, *((places, []) if axis == "N" else ([], places)))
        pieces = []
        for start, length in zip(accumulate(sizes, initial=0), sizes, strict=False):
            if length % ranks:
                raise ValueError(f"{axis} = {length} does not divide among {ranks} ranks")
            step = length // ranks
            _check_cut(stored, axis, step, [start, *([step] if ranks > 1 else [])])
            pieces.append(_narrow(stored, dim, start + rank * step, step))
        return _join(pieces, dim).all_tensors()


def _parse(shard: GivenShard, format: str) -> Checkpoint:
    if not isinstance(shard, list | tuple) or len(shard) not in (2, 3, 4):
        raise TypeError(f"expected (weight, weight_scale, global_scale), not {type(shard).__name__}")
    if len(shard) == 2 and codec_of(get_format(format)).has_global_scale:
        raise ValueError("its global_scale is missing; give None if it has none")
    weight, weight_scale, global_scale, zero_point = (*shard, None, None)[:4]
    return parse(weight, weight_scale, global_scale, format, zero_point)


def _spread(stored: Checkpoint) -> Checkpoint:
    """With scales whose dimensions are the weight's leading ones."""
    shape, scale, factor = stored.shape, stored.weight_scale, stored.global_scale
    if stored.format.has_row_scales and not stored.format.family:  # in a family, rows keep their one column of scales
        scale = per_row(scale, shape)
    elif stored.format.has_block_scales:
        scale = scale.reshape(*shape[:-2], *block_grid(shape[-2], shape[-1], stored.format.block))
    return replace(stored, weight_scale=scale, global_scale=None if factor is None else per_row(factor, shape))


def _refined(stored: Checkpoint, rows: list[int], columns: list[int]) -> Checkpoint:
    """With blocks that end at these numbers, if any can. Repeating scales changes no weight."""
    (*_, n, k), old, format = stored.shape, stored.format.block, refined(stored.format, rows, columns)
    grid, scale = block_grid(n, k, format.block), _spread(stored).weight_scale
    scale = scale.repeat_interleave(old[0] // format.block[0], -2).repeat_interleave(old[1] // format.block[1], -1)
    return replace(stored, format=format, weight_scale=scale[..., : grid[0], : grid[1]])


def _block(stored: Checkpoint, axis: str) -> int:
    """How many weights along this axis share an entry of weight_scale."""
    return 1 if axis == "E" else stored.format.block[axis == "K"] or 1


def _check_cut(stored: Checkpoint, axis: str, step: int, places: list[int]) -> None:
    """Does not depend on the rank, so that all ranks refuse together."""
    format, block = stored.format, _block(stored, axis)
    name = format.family if format.has_block_scales else format.name
    if any(place % block for place in places):
        raise ValueError(f"{axis} = {step} per rank cuts inside a {name} scale block of {block}")
    if axis == "K" and step % format.k_multiple:
        raise ValueError(f"K = {step} per rank is no multiple of {format.k_multiple}, which {format.name} needs")


def _unit(stored: Checkpoint, name: str, dim: int) -> int:
    """How many weights along `dim` share an entry of this tensor, or 0 if the tensor does not run along it."""
    axis, format = "ENK"[dim - len(stored.shape)], stored.format
    if name == "weight":
        return 8 // format.bits if axis == "K" else 1
    if name == "global_scale":
        return int(axis != "K")
    return 0 if axis == "K" and format.has_row_scales else _block(stored, axis)


def _narrow(stored: Checkpoint, dim: int, start: int, length: int) -> Checkpoint:
    def narrow(name: str, tensor: Tensor) -> Tensor:
        unit = _unit(stored, name, dim)
        return tensor.narrow(dim, start // unit, ceil_div(length, unit)) if unit else tensor

    return stored.map(narrow)


@without_autocast
def _join(parts: list[Checkpoint], dim: int) -> Checkpoint:
    def join(name: str, first: Tensor) -> Tensor:
        if _unit(parts[0], name, dim):
            return torch.cat([getattr(each, name) for each in parts], dim)
        return first.clone(memory_format=torch.contiguous_format)

    return parts[0].map(join)
