"""The linear op in plain torch, for CPU tensors."""

import torch
from torch import Tensor

from ...quant.formats import get_format
from ...quant.formats.minifloat import E4M3_MAX, round_e4m3
from ...quant.formats.parts import row_slices
from ...quant.inputs import FP8_STAGE
from ...quant.layout import Tiles


@torch.no_grad()
def linear_reference(
    x: Tensor,
    tiles: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    format_name: str,
    n: int,
    *,
    dtype: torch.dtype | None = None,
    fp8: bool = False,
) -> Tensor:
    """Sums in float64, so that the order that BLAS picks for a given M all but never shows in the result."""
    k = x.shape[-1]
    weight = Tiles(get_format(format_name), (n, k), x.dtype, tiles, scales)
    inputs = x.reshape(-1, k)
    inputs = _as_fp8(inputs, weight.format.has_block_scales, scales[-1]) if fp8 else inputs.double()
    y = x.new_empty(inputs.shape[0], n, dtype=dtype)
    for rows in row_slices(n, k):
        sums = inputs @ weight.decode((rows,), fp8).T * scales[rows]
        y[:, rows] = sums if bias is None else sums + bias[rows]
    return y.view(*x.shape[:-1], n)


def _as_fp8(x: Tensor, stage_scales: bool, input_scale: Tensor) -> Tensor:
    """In float64: the values that the quantiser's codes and scales stand for. An `input_scale` of 0 is none."""
    k = x.shape[1]
    groups = torch.nn.functional.pad(x.float(), (0, -k % FP8_STAGE))
    groups = groups.unflatten(1, (-1, FP8_STAGE if stage_scales else groups.shape[1]))
    amax = groups.abs().amax(2, keepdim=True)
    largest = torch.full_like(amax, E4M3_MAX)  # on a GPU, dividing by a Python number rounds twice
    scales = amax.clamp(min=1e-10) / largest if stage_scales else (amax / largest).clamp(min=1 / (E4M3_MAX * 512))
    scales = scales if input_scale == 0 else input_scale
    return (round_e4m3(groups / scales).double() * scales).flatten(1)[:, :k]
