"""nk.rms_norm: the argument checks, the CPU reference, and the torch op that tracing sees."""

from typing import overload

import torch
from torch import Tensor

from ...quant.formats import dtype_name
from ...quant.packed import DTYPE_NAMES
from ..arguments import check_tensor, require_tensor
from ..autograd import forward_only
from ..tracing import define_op, is_eager
from .plan import NormProblem
from .runner import launch_norm

MAX_ROWS = 2**31 - 1


@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, residual: None = ..., weight_offset: float = ...
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, residual: Tensor, weight_offset: float = ...
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, residual: Tensor | None = None, weight_offset: float = 0.0
) -> Tensor | tuple[Tensor, Tensor]:
    """x / sqrt(mean(x ** 2) + eps) * (weight + weight_offset) over the last dimension, rounded once. Forward only.

    With a residual it returns (y, total), where total = x + residual and y is the norm of that.
    """
    check_norm(x, weight, eps, residual, weight_offset)
    if is_eager(x, weight):
        results = run_norm(x, weight, eps, residual, weight_offset)
    else:
        added = None if residual is None else residual.detach()
        results = torch.ops.nvrtc_kernels.rms_norm(x.detach(), weight.detach(), eps, added, weight_offset)
    y = forward_only(results[0], None, "nk.rms_norm", x, weight, residual)
    return y if residual is None else (y, forward_only(results[1], None, "nk.rms_norm", x, residual))


def check_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, offset: float) -> None:
    require_tensor("x", x)
    if x.dtype not in DTYPE_NAMES:
        raise TypeError(f"x must have dtype torch.bfloat16 or torch.float16, not {x.dtype}")
    if not x.dim():
        raise ValueError("x must have at least one dimension")
    check_tensor("weight", weight, x.shape[-1:], (x.dtype, torch.float32), x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, (x.dtype,), x.device)
    for name, number, least in (("eps", eps, 0), ("weight_offset", offset, -1e30)):
        if not isinstance(number, int | float):
            raise TypeError(f"{name} must be a number, not {type(number).__name__}")
        if not least <= number <= 1e30:
            raise ValueError(f"{name} must be from {least} to 1e30, not {number}")


def run_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, offset: float) -> list[Tensor]:
    if x.numel() > MAX_ROWS * x.shape[-1]:
        raise ValueError(f"x has {x.numel() // x.shape[-1]} rows; the limit is {MAX_ROWS}")
    return (launch_norm if x.is_cuda else _reference)(x, weight, eps, residual, offset)


@torch.no_grad()
def _reference(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, offset: float) -> list[Tensor]:
    """In float64, so that a row's result all but never depends on the rest of the call."""
    NormProblem(x.shape[-1], dtype_name(x.dtype))
    totals = [] if residual is None else [(x + residual).contiguous()]
    wide = (totals[0] if totals else x).double()
    y = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + offset)
    return [y.to(x.dtype).contiguous(), *totals]


def _shape_only(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, offset: float) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


_SIGNATURE = "(Tensor x, Tensor weight, float eps, Tensor? residual, float weight_offset) -> Tensor[]"
define_op("rms_norm", _SIGNATURE, run_norm, _shape_only)
