"""Dense weights -> a checkpoint's tensors, by each format's own recipe."""

import torch

from .formats import check_shape, get_format
from .formats.checks import check_dimensions
from .formats.codec import codec_of, float_slices


@torch.no_grad()
def quantize(
    dense: torch.Tensor, format: str = "nvfp4", *, per_row: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """(weight, weight_scale, global_scale) for an [N, K] weight or an [E, N, K] stack, as pack_weight takes them.

    Only "nvfp4" has a global scale. `per_row` gives "fp8" one scale per row in place of one for the tensor.
    Each expert of a stack is calibrated alone.
    """
    spec = get_format(format)
    if not isinstance(dense, torch.Tensor) or not dense.is_floating_point():
        raise TypeError(f"dense must be a floating-point tensor, not {getattr(dense, 'dtype', type(dense).__name__)}")
    check_dimensions("dense", dense)
    if per_row and not spec.has_row_scales:
        raise ValueError(f"per_row applies to the fp8 format, not to {format}")
    if dense.dim() == 3:
        weights, scales, factors = zip(*(quantize(expert, format, per_row=per_row) for expert in dense), strict=True)
        return torch.stack(weights), torch.stack(scales), None if factors[0] is None else torch.stack(factors)
    check_shape(dense.shape[0], dense.shape[1], spec)
    row_amax = torch.cat([values.abs().amax(1) for _, values in float_slices(dense)])
    if not row_amax.isfinite().all():
        raise ValueError("dense holds NaN or infinity")
    return codec_of(spec).quantize(dense, row_amax if per_row else row_amax.amax()).tensors()
