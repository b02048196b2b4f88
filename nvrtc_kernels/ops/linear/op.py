"""nk.linear: the argument checks, the eager path, and the torch ops that tracing sees."""

from functools import cache

import torch
from torch import Tensor

from ...quant.inputs import NVFP4_INPUTS, split_op_format
from ...quant.packed import DTYPE_NAMES, PackedWeight, require_matrix
from ..arguments import check_input, check_out, check_tensor
from ..autograd import forward_only, mark_written
from ..gemm.fp8 import wants_fp8
from ..gemm.problem import LinearProblem
from ..gemm.reference import linear_reference
from ..mm_fp4 import linear as w4a4
from ..tracing import call_op, define_op_with_out, is_eager
from .runner import Runner

# The activation formats that have kernels of their own. Each module has load_all() and run().
_QUANTIZED = {NVFP4_INPUTS.op_format: w4a4}


@cache
def _problem(n: int, k: int, op_format: str, dtype: torch.dtype, batch_invariant: bool) -> LinearProblem:
    format, input_format = split_op_format(op_format)
    return LinearProblem(n, k, format, DTYPE_NAMES[dtype], batch_invariant, input_format)


@cache
def _runner(n: int, k: int, format: str, dtype: torch.dtype, batch_invariant: bool, device: int) -> Runner:
    return Runner(_problem(n, k, format, dtype, batch_invariant), device)


def preload_linear(w: PackedWeight, batch_invariant: bool) -> None:
    if w.device.type == "cuda" and w._op_format in _QUANTIZED:
        _QUANTIZED[w._op_format].load_all(w._n, w._k, w._dtype, batch_invariant, w.device.index)
    elif w.device.type == "cuda":
        _runner(w._n, w._k, w._op_format, w._dtype, batch_invariant, w.device.index).load_all()


def linear(
    x: Tensor, w: PackedWeight, bias: Tensor | None = None, *, out: Tensor | None = None, batch_invariant: bool = False
) -> Tensor:
    """x @ W.T + bias for x of shape [..., K]. Accumulators, scale and bias are fp32, rounded once. Forward only.

    If the weight was packed with an input_format or an input_scale, x may be quantised first.

    A row's bits are the same in every call of up to 32 rows, and with `batch_invariant` in every call.
    """
    _check(x, w, bias, out)
    arguments = (w._tiles, w._scales, bias, w._op_format, w._n, bool(batch_invariant))
    if is_eager(x):
        y = _run(x, *arguments, out)
    else:
        arguments = (*arguments[:2], None if bias is None else bias.detach(), *arguments[3:])
        y = call_op("linear", x.detach(), *arguments, out=out)
    return forward_only(y, out, "nk.linear", x) if x.requires_grad else y


def _check(x: Tensor, w: PackedWeight, bias: Tensor | None, out: Tensor | None) -> None:
    require_matrix(w)
    check_input(x, w)
    if bias is not None:
        check_tensor("bias", bias, (w._n,), (x.dtype, torch.float32), x.device)
    if out is not None:
        check_out(out, (*x.shape[:-1], w._n), x)


def _run(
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
    if x.is_cuda:
        runner = _runner(n, x.shape[-1], format, x.dtype, batch_invariant, x.get_device())
        return runner.run(x, tiles, scales, bias, out)
    if x.is_meta:
        y = _shape_only(x, tiles, scales, bias, format, n)
    else:
        layer = _problem(n, x.shape[-1], format, x.dtype, batch_invariant)
        y = linear_reference(x, tiles, scales, bias, layer.format, n, fp8=wants_fp8(layer, x.numel() // layer.k))
    return y if out is None else out.copy_(y)


def _shape_only(
    x: Tensor, tiles: Tensor, scales: Tensor, bias: Tensor | None, format: str, n: int, *_: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], n))


_INPUTS = "Tensor x, Tensor tiles, Tensor scales, Tensor? bias, str format, int n, bool batch_invariant"
define_op_with_out("linear", _INPUTS, _run, _shape_only)
