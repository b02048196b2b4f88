"""Both ops in plain torch, for CPU tensors."""

import torch
from torch import Tensor

from ...quant.formats.minifloat import E4M3_NAN, e2m1_values, round_e2m1, round_e4m3
from ...quant.formats.parts import row_slices
from ...quant.swizzle import swizzle, unswizzle


@torch.no_grad()
def quantize_reference(
    x: Tensor, scale: Tensor | None, inverse: bool, swizzled: bool, as_flashinfer: bool = False
) -> tuple[Tensor, Tensor]:
    gain = x.new_ones((), dtype=torch.float32) if scale is None else scale.reshape(())
    gain, blocks = 1 / gain if inverse else gain, x.reshape(-1, x.shape[-1]).float().unflatten(1, (-1, 16))
    blocks = blocks if as_flashinfer else blocks * gain
    largest = blocks.abs().amax(2)
    scales = round_e4m3(largest * (gain * (1 / 6)) if as_flashinfer else largest / blocks.new_tensor(6.0))
    sizes = scales.float()[..., None]
    if as_flashinfer:
        factors = (1 / (sizes * (1 / gain))).clamp(max=torch.finfo().max) * (largest[..., None] != 0)
        values = torch.where(sizes.isnan(), 0.0, blocks * factors).flatten(1)
    else:
        values = torch.where(sizes > 0, blocks / sizes, 0.0).flatten(1)
    signs = values.signbit().to(torch.uint8) * 8  # -0 keeps its sign, as in Blackwell's conversion
    codes = round_e2m1(values, mx=False) | signs[:, 0::2] | signs[:, 1::2] << 4
    scales = torch.where(sizes[..., 0].isnan(), E4M3_NAN, scales.view(torch.uint8))
    return codes.view(*x.shape[:-1], x.shape[-1] // 2), swizzle(scales) if swizzled else scales


def values_of(codes: Tensor, swizzled: Tensor, rows: slice) -> Tensor:
    """float64: these rows' codes times their block scales."""
    scales = unswizzle(swizzled, rows, codes.shape[1] // 8).view(torch.float8_e4m3fn).double()
    return e2m1_values(codes[rows]) * scales.repeat_interleave(16, 1)


@torch.no_grad()
def mm_reference(
    a: Tensor,
    weight: Tensor,
    a_scales: Tensor,
    weight_scales: Tensor,
    factor: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """For uint8 operands with a row of k each, and flat scales. `factor` broadcasts to the result.

    Sums in float64, so that the order that BLAS picks for a given M all but never shows in the result.
    """
    (m, half_k), n = a.shape, len(weight)
    inputs, y = values_of(a, a_scales, slice(0, m)), a.new_empty(m, n, dtype=dtype)
    for rows in row_slices(n, 2 * half_k):
        sums = inputs @ values_of(weight, weight_scales, rows).T
        sums = sums if factor is None else sums * factor.expand(m, n)[:, rows]
        y[:, rows] = sums if bias is None else sums + bias[rows]
    return y
