"""The activation of a gated MLP, for the engine plugins: its launch, its CPU reference and its torch op."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...jit.target import Target
from ...quant.formats import ceil_div, dtype_name
from ..gemm.tma import serving_target
from ..tracing import define_op, is_eager
from .op import MAX_ROWS
from .plan import ActivationProblem, activation_programs
from .runner import usable_rows


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """x is [..., 2N], the gate's columns and then up's. "geglu" is GELU's tanh form."""
    if activation not in ("swiglu", "geglu"):
        raise ValueError(f"activation must be swiglu or geglu, not {activation!r}")
    found: Tensor = _run(x, activation) if is_eager(x) else torch.ops.nvrtc_kernels.gated_activation(x, activation)
    return found


def _run(x: Tensor, activation: str) -> Tensor:
    if not x.shape[-1] or x.shape[-1] % 16 or x.numel() > MAX_ROWS * x.shape[-1]:
        raise ValueError(f"x must have a multiple of 16 columns and at most {MAX_ROWS} rows, not shape {list(x.shape)}")
    return (launch_activation if x.is_cuda else _reference)(x, activation)


def _reference(x: Tensor, activation: str) -> Tensor:
    gate, up = x.detach().double().chunk(2, -1)
    return ((silu(gate) if activation == "swiglu" else gelu(gate, approximate="tanh")) * up).to(x.dtype).contiguous()


@cache
def activation_kernel(dtype: torch.dtype, device: int, target: Target | None = None) -> Kernel:
    problem, target = ActivationProblem(dtype_name(dtype)), target or serving_target(device)
    return Kernel(activation_programs(problem, target)[0], device, Request("gated_activation", problem, target.plain))


def launch_activation(x: Tensor, activation: str, target: Target | None = None) -> Tensor:
    """`target` overrules the TMA gate."""
    device, y = x.get_device(), _shape_only(x, activation)
    if pieces := y.numel() // 8:
        kernel, (x, stride), width = activation_kernel(x.dtype, device, target), usable_rows(x), y.shape[-1] // 8
        operands = x.data_ptr(), y.data_ptr(), stride // 8, width, pieces // width, activation == "geglu"
        kernel.launch(ceil_div(pieces, kernel.program.threads), current_stream(device), operands)
    return y


def _shape_only(x: Tensor, activation: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


define_op("gated_activation", "(Tensor x, str activation) -> Tensor", _run, _shape_only)
