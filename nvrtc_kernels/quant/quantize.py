"""Dense weights -> a checkpoint's tensors, by ModelOpt's max-calibration recipes."""

import torch

from .checkpoint import block_grid, check_dimensions, e8m0_values, row_slices
from .formats import FP8_BLOCK, check_shape, get_format

_E4M3_MAX = 448.0
_E2M1_MAX = 6.0
_TINY = torch.finfo(torch.float32).tiny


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
    if per_row and format != "fp8":
        raise ValueError(f"per_row applies to the fp8 format, not to {format}")
    if dense.dim() == 3:
        weights, scales, factors = zip(*(quantize(expert, format, per_row=per_row) for expert in dense), strict=True)
        return torch.stack(weights), torch.stack(scales), torch.stack(factors) if format == "nvfp4" else None
    n, k = dense.shape
    check_shape(n, k, spec)
    row_amax = torch.cat([dense[rows].float().abs().amax(1) for rows in row_slices(n, k)])
    if not row_amax.isfinite().all():
        raise ValueError("dense holds NaN or infinity")

    factor = _scale_for(row_amax.amax(), _E2M1_MAX * _E4M3_MAX)
    row_scale = _scale_for(row_amax if per_row else row_amax.amax(), _E4M3_MAX)
    parts = []
    for rows in row_slices(n, k):
        values = dense[rows].float().contiguous()
        if format == "nvfp4":
            parts.append(_nvfp4(values, factor))
        elif format == "fp8":
            parts.append((round_e4m3(values / row_scale.expand(n)[rows, None]), row_scale))
        else:
            parts.append(_mx(values, spec.bits) if spec.group else _fp8_block(values))
    weight = torch.cat([codes for codes, _ in parts])
    scale = row_scale if format == "fp8" else torch.cat([scales for _, scales in parts])
    return weight, scale, factor if format == "nvfp4" else None


def _scale_for(amax: torch.Tensor, largest_code: float) -> torch.Tensor:
    """All zeros get the scale 1, since 0 would make NaN of them."""
    # On a GPU, dividing by a Python number multiplies by its reciprocal, which can round differently.
    return torch.where(amax == 0, 1.0, (amax / amax.new_tensor(largest_code)).clamp(min=_TINY))


def round_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def round_e2m1(values: torch.Tensor, *, mx: bool) -> torch.Tensor:
    """Two codes per byte, saturating. As in ModelOpt, ties go to even; for MX, down, and 0 becomes -0."""
    magnitudes = values.abs()
    codes = (values <= 0 if mx else values < 0).to(torch.uint8) * 8
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += magnitudes >= midpoint if below % 2 and not mx else magnitudes > midpoint
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _nvfp4(values: torch.Tensor, factor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = values.unflatten(1, (-1, 16))
    amax = blocks.abs().amax(2)
    scales = round_e4m3(torch.where(amax == 0, 1.0, (amax / (_E2M1_MAX * factor)).clamp(min=2.0**-9)))
    return round_e2m1((blocks / (scales.float() * factor)[..., None]).flatten(1), mx=False), scales


def _mx(values: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = values.unflatten(1, (-1, 32))
    ratio = blocks.abs().amax(2) / values.new_tensor(_E2M1_MAX if bits == 4 else _E4M3_MAX)
    exponents = ((ratio.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)  # the next power of two
    scaled = (blocks / e8m0_values(exponents)[..., None]).flatten(1)
    return round_e2m1(scaled, mx=True) if bits == 4 else round_e4m3(scaled), exponents


def _fp8_block(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    n, k = values.shape
    rows, columns = block_grid(n, k)
    blocks = torch.nn.functional.pad(values, (0, -k % FP8_BLOCK, 0, -n % FP8_BLOCK))
    blocks = blocks.view(rows, FP8_BLOCK, columns, FP8_BLOCK)
    scales = _scale_for(blocks.abs().amax((1, 3)), _E4M3_MAX)
    return round_e4m3((blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[:n, :k]), scales
