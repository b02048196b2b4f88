"""Dense weights -> a checkpoint's tensors, by each format's own recipe."""

from typing import Literal, overload

import torch
from torch import Tensor

from .autocast import without_autocast
from .formats import FORMATS, Format, check_shape, get_format
from .formats.checks import check_dimensions
from .formats.codec import Checkpoint, Shard, ShardWithZeroPoint, codec_of, float_slices


@overload
def quantize(dense: Tensor, format: str = "nvfp4", *, per_row: bool = False) -> Shard: ...
@overload
def quantize(dense: Tensor, format: str, *, per_row: bool = False, zero_point: Literal[True]) -> ShardWithZeroPoint: ...
def quantize(
    dense: Tensor, format: str = "nvfp4", *, per_row: bool = False, zero_point: bool = False
) -> Shard | ShardWithZeroPoint:
    """(weight, weight_scale, global_scale) for an [N, K] weight or an [E, N, K] stack, as pack_weight takes them.

    Only "nvfp4" has a global scale. `per_row` gives "fp8", "int4" or "int8" one scale per row. `zero_point` gives
    integer weights zero points, which come as a fourth tensor. Each expert of a stack is calibrated alone.
    """
    spec = get_format(format)
    if not isinstance(dense, Tensor) or not dense.is_floating_point():
        raise TypeError(f"dense must be a floating-point tensor, not {getattr(dense, 'dtype', type(dense).__name__)}")
    check_dimensions("dense", dense)
    if per_row and format == spec.family:
        spec = FORMATS[spec.whole_row]
    if per_row and not spec.has_row_scales:
        raise ValueError(f"per_row applies to the fp8, int4 and int8 formats, not to {format}")
    if zero_point and not spec.with_zero_point:
        raise ValueError(f"zero_point applies to the integer formats, not to {format}")
    return quantized(dense, FORMATS[spec.with_zero_point] if zero_point else spec, per_row).all_tensors()


@torch.no_grad()
@without_autocast
def quantized(dense: Tensor, format: Format, per_row: bool = False) -> Checkpoint:
    if dense.dim() == 3:
        experts = [quantized(expert, format, per_row) for expert in dense]
        return experts[0].map(lambda name, _: torch.stack([getattr(expert, name) for expert in experts]))
    check_shape(dense.shape[0], dense.shape[1], format)
    row_amax = torch.cat([values.abs().amax(1) for _, values in float_slices(dense)])
    if not row_amax.isfinite().all():
        raise ValueError("dense holds NaN or infinity")
    return codec_of(format).quantize(dense, row_amax if per_row else row_amax.amax())
