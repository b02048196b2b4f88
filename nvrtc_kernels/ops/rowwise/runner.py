"""Launches the norm on CUDA tensors that are already checked."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...jit.target import Target
from ...quant.formats import ceil_div, dtype_name
from ..arguments import address_of, row_stride_of
from ..gemm.tma import serving_target
from .plan import NormProblem, programs


class Quantized(NamedTuple):
    """Where a norm leaves its result in FP8."""

    kind: str | None  # NormProblem's
    address: int
    input_scale: int


@cache
def norm_kernel(k: int, dtype: torch.dtype, device: int, target: Target | None, fp8: str | None) -> tuple[Kernel, int]:
    """With the rows of one CTA."""
    problem, target = NormProblem(k, dtype_name(dtype), fp8), target or serving_target(device)
    kernel = Kernel(programs(problem, target)[0], device, Request("rms_norm", problem, target.plain))
    return kernel, problem.rows_per_cta


def launch_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    offset: float,
    target: Target | None = None,
    into: Quantized | None = None,
) -> list[Tensor]:
    """Gives y, unless that goes `into` a GEMM's workspace, and then any total. `target` overrules the TMA gate."""
    k, device = x.shape[-1], x.get_device()
    kernel, rows_per_cta = norm_kernel(k, x.dtype, device, target, into and into.kind)
    results = [x.new_empty(x.shape) for _ in range((into is None) + (residual is not None))]
    if m := x.numel() // k:
        (x, x_stride), (weight, _) = usable_rows(x), usable_rows(weight)
        residual, residual_stride = (None, 0) if residual is None else usable_rows(residual)
        inputs = x.data_ptr(), address_of(residual), weight.data_ptr()
        y, input_scale = into[1:] if into else (results[0].data_ptr(), 0)
        outputs = y, 0 if residual is None else results[-1].data_ptr(), input_scale
        sizes = x_stride // 8, residual_stride // 8, m, weight.dtype is torch.float32
        kernel.launch(ceil_div(m, rows_per_cta), current_stream(device), (*inputs, *outputs, *sizes, eps, offset))
    return results


def usable_rows(rows: Tensor) -> tuple[Tensor, int]:
    """The tensor or a copy of it, with the distance between its rows."""
    stride = rows.shape[-1] if rows.is_contiguous() else row_stride_of(rows)
    if stride and stride % 8 == 0 and rows.data_ptr() % 16 == 0:
        return rows, stride
    return rows.clone(memory_format=torch.contiguous_format), rows.shape[-1]
