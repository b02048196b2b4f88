"""The linear op in plain torch, for CPU tensors."""

import torch
from torch import Tensor

from ...quant.formats import get_format
from ...quant.formats.parts import row_slices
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
) -> Tensor:
    """Sums in float64, so that the order that BLAS picks for a given M all but never shows in the result."""
    k = x.shape[-1]
    weight = Tiles(get_format(format_name), (n, k), x.dtype, tiles, scales)
    inputs = x.reshape(-1, k).double()
    y = x.new_empty(inputs.shape[0], n, dtype=dtype)
    for rows in row_slices(n, k):
        sums = inputs @ weight.decode((rows,)).T * scales[rows]
        y[:, rows] = sums if bias is None else sums + bias[rows]
    return y.view(*x.shape[:-1], n)
