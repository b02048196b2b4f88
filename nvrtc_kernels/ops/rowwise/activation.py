"""The activation of a gated MLP as a kernel of its own: its launch, its CPU reference and its torch ops."""

from functools import cache

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...jit.target import Target
from ...quant.formats import ceil_div, dtype_name
from ...quant.gated import ACTIVATIONS
from ..gemm.reference import activate
from ..gemm.tma import serving_target
from ..tracing import define_op, is_eager
from .op import MAX_ROWS
from .plan import ActivationProblem, activation_programs
from .runner import usable_rows


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """x is [..., 2N], the gate's columns and then up's. "geglu" is GELU's tanh form."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be swiglu or geglu, not {activation!r}")
    found: Tensor = _run(x, activation) if is_eager(x) else torch.ops.nvrtc_kernels.gated_activation(x, activation)
    return found


def joined(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """The same for two tensors of one shape and dtype."""
    run = _join if is_eager(gate, up) else torch.ops.nvrtc_kernels.join_gated
    found: Tensor = run(gate, up, activation)
    return found


def _run(x: Tensor, activation: str) -> Tensor:
    if not x.shape[-1] or x.shape[-1] % 16:
        raise ValueError(f"x must have a multiple of 16 columns, not shape {list(x.shape)}")
    gate, up = x.chunk(2, -1)
    return _join(gate, up, activation)


def _join(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if gate.numel() > MAX_ROWS * gate.shape[-1]:
        raise ValueError(f"the gate has shape {list(gate.shape)}; the limit is {MAX_ROWS} rows")
    return (launch_activation if gate.is_cuda else _reference)(gate, up, activation)


def _reference(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return activate(gate.detach().double(), up.detach().double(), activation).to(gate.dtype).contiguous()


@cache
def activation_kernel(dtype: torch.dtype, device: int, target: Target | None = None) -> Kernel:
    problem, target = ActivationProblem(dtype_name(dtype)), target or serving_target(device)
    return Kernel(activation_programs(problem, target)[0], device, Request("gated_activation", problem, target.plain))


def launch_activation(gate: Tensor, up: Tensor, activation: str, target: Target | None = None) -> Tensor:
    """`target` overrules the TMA gate."""
    device, y = gate.get_device(), gate.new_empty(gate.shape)
    if pieces := y.numel() // 8:
        kernel, width = activation_kernel(y.dtype, device, target), y.shape[-1] // 8
        (gate, gate_stride), (up, up_stride) = usable_rows(gate), usable_rows(up)
        inputs = gate.data_ptr(), up.data_ptr(), gate_stride // 8, up_stride // 8
        operands = *inputs, y.data_ptr(), width, pieces // width, activation == "geglu"
        kernel.launch(ceil_div(pieces, kernel.program.threads), current_stream(device), operands)
    return y


def _shape_only(x: Tensor, activation: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


define_op("gated_activation", "(Tensor x, str activation) -> Tensor", _run, _shape_only)
define_op(
    "join_gated",
    "(Tensor gate, Tensor up, str activation) -> Tensor",
    _join,
    lambda gate, *_: gate.new_empty(gate.shape),
)
