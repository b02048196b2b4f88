"""The tensors that each dialect stores for a layer, with the shapes that one rank loads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...checkpoints.algorithms import AWQ, COMPRESSED, MODELOPT, NATIVE, TRANSPOSED, Algorithm
from ...quant.formats import Format
from ...quant.formats.parts import block_grid

_E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Slot:
    """One tensor. Its axes tell an engine's loader how to cut and fuse it."""

    name: str
    role: str  # "codes", "scales", "factors" (NVFP4's global scales) or "other"
    dtype: torch.dtype
    shape: tuple[int, ...]
    n_axis: int | None = None
    k_axis: int | None = None
    rows_per_item: int = 1  # of a word that is packed along N
    per_shard: bool = False  # whether it has one number for each fused shard

    def blank(self, *experts: int) -> Tensor:
        """Float scales start as NaN, so that one which the checkpoint lacks is noticed."""
        is_scale = self.role in ("scales", "factors") and self.dtype.is_floating_point
        return torch.full((*experts, *self.shape), torch.nan if is_scale else 0, dtype=self.dtype)


def slots(algorithm: Algorithm, format: Format, widths: Sequence[int], k: int, shards: tuple[int, ...]) -> list[Slot]:
    """`format` may have finer blocks than the checkpoint. `shards` is the shape of what has a number for each one."""
    n, dialect = sum(widths), algorithm.dialect
    if format.whole_row:
        return _integer_slots(dialect, format, n, k)

    def per_shard(name: str, role: str) -> Slot:
        return Slot(name, role, torch.float32, shards, per_shard=True)

    codes = "weight_packed" if dialect == COMPRESSED and format.bits == 4 else "weight"
    found = [Slot(codes, "codes", torch.uint8 if format.bits == 4 else _E4M3, (n, k * format.bits // 8), 0, 1)]
    if format.group:
        dtype = _E4M3 if format.name == "nvfp4" else torch.uint8
        found.append(Slot("weight_scale", "scales", dtype, (n, k // format.group), 0, 1))
    elif format.has_block_scales:
        name = "weight_scale_inv" if dialect == NATIVE else "weight_scale"
        found.append(Slot(name, "scales", torch.float32, block_grid(n, k, format.block), 0, 1))
    elif algorithm.per_row:
        found.append(Slot("weight_scale", "scales", torch.float32, (n, 1) if dialect == COMPRESSED else (n,), 0))
    else:
        found.append(per_shard("weight_scale", "scales"))
    is_global = dialect == COMPRESSED and format.name == "nvfp4"
    if format.name == "nvfp4":
        found.append(per_shard("weight_global_scale" if is_global else "weight_scale_2", "factors"))
    # Our FP8 activations get a scale for each token, which clips none, but the loader needs a place for this one.
    if algorithm.has_input_scale or dialect == MODELOPT:
        found.append(per_shard("input_global_scale" if is_global else "input_scale", "other"))
    return found


def _integer_slots(dialect: str, format: Format, n: int, k: int) -> list[Slot]:
    """Scales are held in fp32, so that a model which runs in bf16 does not round the checkpoint's fp16 ones."""
    per_word, groups, words = 32 // format.bits, k // (format.group or k), torch.int32
    if dialect not in TRANSPOSED:
        k_axis = 1 if format.group else None
        zeros = Slot("weight_zero_point", "other", words, (-(-n // per_word), groups), 0, k_axis, per_word)
        return [
            Slot("weight_packed", "codes", words, (n, k // per_word), 0, 1),
            Slot("weight_scale", "scales", torch.float32, (n, groups), 0, k_axis),
            Slot("weight_shape", "other", torch.int64, (2,)),
            *[zeros] * format.has_zero_point,
        ]
    k_axis = 0 if format.group else None
    shape, rows_per_item = ((k, n // per_word), per_word) if dialect == AWQ else ((k // per_word, n), 1)
    return [
        Slot("qweight", "codes", words, shape, 1, 0, rows_per_item),
        Slot("scales", "scales", torch.float32, (groups, n), 1, k_axis),
        Slot("qzeros", "other", words, (groups, n // per_word), 1, k_axis, per_word),
    ]
