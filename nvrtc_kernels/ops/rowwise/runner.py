"""Launches the norm on CUDA tensors that are already checked."""

from functools import cache

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...jit.target import Target
from ...quant.formats import ceil_div, dtype_name
from ..arguments import row_stride_of
from ..gemm.tma import serving_target
from .plan import NormProblem, programs


@cache
def norm_kernel(k: int, dtype: torch.dtype, device: int, target: Target | None) -> tuple[Kernel, int]:
    """With the rows of one CTA."""
    problem, target = NormProblem(k, dtype_name(dtype)), target or serving_target(device)
    return Kernel(
        programs(problem, target)[0], device, Request("rms_norm", problem, target.plain)
    ), problem.rows_per_cta


def launch_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, offset: float, target: Target | None = None
) -> list[Tensor]:
    """`target` overrules the TMA gate."""
    k, device = x.shape[-1], x.get_device()
    kernel, rows_per_cta = norm_kernel(k, x.dtype, device, target)
    results = [x.new_empty(x.shape)] if residual is None else [x.new_empty(x.shape), x.new_empty(x.shape)]
    if m := x.numel() // k:
        (x, x_stride), (weight, _) = usable_rows(x), usable_rows(weight)
        residual, residual_stride = (None, 0) if residual is None else usable_rows(residual)
        inputs = x.data_ptr(), 0 if residual is None else residual.data_ptr(), weight.data_ptr()
        sizes = x_stride // 8, residual_stride // 8, m, weight.dtype is torch.float32
        operands = *inputs, results[0].data_ptr(), results[-1].data_ptr(), *sizes, eps, offset
        kernel.launch(ceil_div(m, rows_per_cta), current_stream(device), operands)
    return results


def usable_rows(rows: Tensor) -> tuple[Tensor, int]:
    """The tensor or a copy of it, with the distance between its rows."""
    stride = rows.shape[-1] if rows.is_contiguous() else row_stride_of(rows)
    if stride and stride % 8 == 0 and rows.data_ptr() % 16 == 0:
        return rows, stride
    return rows.clone(memory_format=torch.contiguous_format), rows.shape[-1]
