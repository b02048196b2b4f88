"""The linear op in plain torch, for CPU tensors."""

import torch
from torch import Tensor

from ...quant import layout, recode
from ...quant.checkpoint import block_grid, code_values, row_slices
from ...quant.formats import FP8_BLOCK, get_format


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
) -> Tensor:
    """Sums in float64, so that the order that BLAS picks for a given M all but never shows in the result."""
    format, k = get_format(format_name), x.shape[-1]
    inputs = x.reshape(-1, k).double()
    y = x.new_empty(inputs.shape[0], n, dtype=dtype)
    for rows in row_slices(n, k):
        codes, scale_bytes = layout.read_tiles(layout.tiles_of(tiles, (rows,)), format, x.dtype)
        weights = code_values(codes, format).double()
        if format.group:
            weights *= recode.recoded_values(scale_bytes, format).repeat_interleave(format.group, 1)
        weights = weights[: rows.stop - rows.start, :k]
        if format.name == "fp8_block":
            blocks = scales[n:].view(block_grid(n, k))[
                torch.arange(rows.start, rows.stop, device=x.device) // FP8_BLOCK
            ]
            weights *= blocks.repeat_interleave(FP8_BLOCK, 1)[:, :k]
        sums = inputs @ weights.T * scales[rows]
        y[:, rows] = sums if bias is None else sums + bias[rows]
    return y.view(*x.shape[:-1], n)
