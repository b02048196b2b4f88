"""The linear op in plain torch, for CPU tensors."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ...quant.formats import get_format
from ...quant.formats.minifloat import E4M3_MAX, round_e4m3
from ...quant.formats.parts import row_slices
from ...quant.inputs import FP8_STAGE
from ...quant.layout import GatedTiles, Tiles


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
    gated: bool = False,
    activation: str | None = None,
) -> Tensor:
    """Sums in float64, so that the order that BLAS picks for a given M all but never shows in the result.

    Like the kernels, it gives a gated weight's outputs in turns if there is no activation.
    """
    k = x.shape[-1]
    weight = (GatedTiles if gated else Tiles)(get_format(format_name), (n, k), x.dtype, tiles, scales)
    inputs = x.reshape(-1, k)
    inputs = _as_fp8(inputs, weight.format.has_block_scales, scales[-1]) if fp8 else inputs.double()
    if gated and bias is not None:
        bias = torch.stack(bias.chunk(2), 1).flatten()
    branches = 2 if activation else 1
    y = x.new_empty(inputs.shape[0], n // branches, dtype=dtype)
    for rows in row_slices(n, k):
        sums = inputs @ weight.decode((rows,), fp8).T * scales[rows]
        sums = sums if bias is None else sums + bias[rows]
        outputs = activate(sums[:, ::2], sums[:, 1::2], activation) if activation else sums
        y[:, rows.start // branches : rows.stop // branches] = outputs
    return y.view(*x.shape[:-1], n // branches)


def activate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (silu(gate) if activation == "swiglu" else gelu(gate, approximate="tanh")) * up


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
