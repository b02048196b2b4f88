"""nk.linear: the argument checks, the eager path, and the torch ops that tracing sees."""

from functools import cache

import torch
from torch import Tensor

from ...quant.gated import check_activation
from ...quant.inputs import NVFP4_INPUTS, split_op_format
from ...quant.packed import DTYPE_NAMES, PackedWeight, require_matrix
from ..arguments import check_input, check_out, check_tensor
from ..autograd import forward_only, mark_written
from ..gemm.fp8 import wants_fp8
from ..gemm.problem import LinearProblem
from ..gemm.reference import linear_reference
from ..mm_fp4 import linear as w4a4
from ..rowwise.activation import activation_kernel, gated_activation
from ..tracing import call_op, define_op_with_out, is_eager
from .runner import Runner

# The activation formats that have kernels of their own. Each module has load_all() and run().
_QUANTIZED = {NVFP4_INPUTS.op_format: w4a4}


def op_format(w: PackedWeight, activation: str | None) -> str:
    """What the torch ops are told. For a gated weight, a colon and its activation follow, as in "int4+fp8:swiglu"."""
    return f"{w._op_format}:{activation or ''}" if w._gated and w._op_format not in _QUANTIZED else w._op_format


@cache
def _problem(n: int, k: int, op_format: str, dtype: torch.dtype, batch_invariant: bool) -> LinearProblem:
    formats, gated, activation = op_format.partition(":")
    format, input_format = split_op_format(formats)
    return LinearProblem(
        n, k, format, DTYPE_NAMES[dtype], batch_invariant, input_format, bool(gated), activation or None
    )


@cache
def runner_of(n: int, k: int, format: str, dtype: torch.dtype, batch_invariant: bool, device: int) -> Runner:
    return Runner(_problem(n, k, format, dtype, batch_invariant), device)


def preload_linear(w: PackedWeight, activation: str | None, batch_invariant: bool) -> None:
    check_activation(activation, w._gated)
    if w.device.type == "cuda" and w._op_format in _QUANTIZED:
        _QUANTIZED[w._op_format].load_all(w._n, w._k, w._dtype, batch_invariant, w.device.index)
        if activation:
            activation_kernel(w._dtype, w.device.index, None)
    elif w.device.type == "cuda":
        runner_of(w._n, w._k, op_format(w, activation), w._dtype, batch_invariant, w.device.index).load_all()


def linear(
    x: Tensor,
    w: PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """x @ W.T + bias for x of shape [..., K]. Accumulators, scale and bias are fp32, rounded once. Forward only.

    If the weight was packed with an input_format or an input_scale, x may be quantised first. If it is gated, an
    `activation` of "swiglu" or "geglu" gives activation(gate) * up, of shape [..., N / 2].

    A row's bits are the same in every call of up to 32 rows, and with `batch_invariant` in every call.
    """
    check_linear(x, w, bias, activation, out)
    if activation and w._op_format in _QUANTIZED:  # those kernels have no such epilogue
        y = gated_activation(linear(x.detach(), w, bias, batch_invariant=batch_invariant), activation)
        return forward_only(y if out is None else out.copy_(y), out, "nk.linear", x)
    format = op_format(w, activation) if w._gated else w._op_format
    arguments = (w._tiles, w._scales, bias, format, w._n, bool(batch_invariant))
    if is_eager(x):
        y = run_linear(x, *arguments, out)
    else:
        arguments = (*arguments[:2], None if bias is None else bias.detach(), *arguments[3:])
        y = call_op("linear", x.detach(), *arguments, out=out)
    return forward_only(y, out, "nk.linear", x) if x.requires_grad else y


def check_linear(x: Tensor, w: PackedWeight, bias: Tensor | None, activation: str | None, out: Tensor | None) -> None:
    require_matrix(w)
    check_input(x, w)
    if activation is not None:
        check_activation(activation, w._gated)
    if bias is not None:
        check_tensor("bias", bias, (w._n,), (x.dtype, torch.float32), x.device)
    if out is not None:
        check_out(out, (*x.shape[:-1], w._n // 2 if activation else w._n), x)


def run_linear(
    x: Tensor,
    tiles: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    format: str,
    n: int,
    batch_invariant: bool,
    out: Tensor | None = None,
) -> Tensor:
    if out is not None:
        mark_written(out)
    if format in _QUANTIZED and not x.is_meta:
        product: Tensor = _QUANTIZED[format].run(x, tiles, scales, bias, n, batch_invariant, out)
        return product
    in_turns = format[-1] == ":"  # the gate's outputs and up's then come in the order of the packed rows
    if x.is_cuda:
        runner = runner_of(n, x.shape[-1], format, x.dtype, batch_invariant, x.get_device())
        if not in_turns:
            return runner.run(x, tiles, scales, bias, out)
        y = runner.run(x, tiles, scales, bias, None)
    elif x.is_meta:
        y = shape_only(x, tiles, scales, bias, format, n)
    else:
        layer = _problem(n, x.shape[-1], format, x.dtype, batch_invariant)
        fp8 = wants_fp8(layer, x.numel() // layer.k)
        y = linear_reference(
            x, tiles, scales, bias, layer.format, n, fp8=fp8, gated=layer.gated, activation=layer.activation
        )
    if in_turns:
        y = torch.cat([y[..., ::2], y[..., 1::2]], -1)
    return y if out is None else out.copy_(y)


def shape_only(
    x: Tensor, tiles: Tensor, scales: Tensor, bias: Tensor | None, format: str, n: int, *_: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], n // 2 if format.partition(":")[2] else n))


INPUTS = "Tensor x, Tensor tiles, Tensor scales, Tensor? bias, str format, int n, bool batch_invariant"
define_op_with_out("linear", INPUTS, run_linear, shape_only)
