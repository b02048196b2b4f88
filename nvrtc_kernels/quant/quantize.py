"""Dense weights -> a checkpoint's tensors, by each format's own recipe."""

from typing import Any

import torch

from .formats import FORMATS, check_shape, get_format
from .formats.checks import check_dimensions
from .formats.codec import codec_of, float_slices


@torch.no_grad()
def quantize(dense: torch.Tensor, format: str = "nvfp4", *, per_row: bool = False) -> tuple[Any, ...]:
    """(weight, weight_scale, global_scale) for an [N, K] weight or an [E, N, K] stack, as pack_weight takes them.

    Only "nvfp4" has a global scale. A format with zero points gives them as a fourth tensor. `per_row` gives "fp8",
    "int4" or "int8" one scale per row. Each expert of a stack is calibrated alone.
    """
    spec = get_format(format)
    if per_row and format == spec.family:
        spec = FORMATS[spec.whole_row]
    if not isinstance(dense, torch.Tensor) or not dense.is_floating_point():
        raise TypeError(f"dense must be a floating-point tensor, not {getattr(dense, 'dtype', type(dense).__name__)}")
    check_dimensions("dense", dense)
    if per_row and not spec.has_row_scales:
        raise ValueError(f"per_row applies to the fp8, int4 and int8 formats, not to {format}")
    if dense.dim() == 3:
        by_tensor = zip(*(quantize(expert, format, per_row=per_row) for expert in dense), strict=True)
        return tuple(None if tensors[0] is None else torch.stack(tensors) for tensors in by_tensor)
    check_shape(dense.shape[0], dense.shape[1], spec)
    row_amax = torch.cat([values.abs().amax(1) for _, values in float_slices(dense)])
    if not row_amax.isfinite().all():
        raise ValueError("dense holds NaN or infinity")
    return codec_of(spec).quantize(dense, row_amax if per_row else row_amax.amax()).all_tensors()
