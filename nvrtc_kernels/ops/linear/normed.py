"""nk.norm_linear: a norm with the linear layer after it, and perhaps the one before it, in fewer launches."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...quant.packed import PackedWeight
from ..arguments import check_tensor
from ..autograd import forward_only
from ..rowwise.op import check_norm, rms_norm, run_norm
from ..rowwise.plan import NormProblem
from ..rowwise.runner import Quantized, launch_norm
from ..tracing import define_op, is_eager
from .linked import can_link, run_linked
from .op import INPUTS, check_linear, linear, op_format, run_linear, runner_of, shape_only
from .runner import Runner


def norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    w: PackedWeight,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    activation: str | None = None,
    first: PackedWeight | None = None,
    first_bias: Tensor | None = None,
    batch_invariant: bool = False,
) -> Any:
    """nk.linear of nk.rms_norm, with the same bits. With a residual it returns (y, total). Forward only.

    Where the layer takes FP8 activations, the norm's kernel quantises them. With a `first` layer, x passes through
    that before the residual is added. For up to 32 rows of bf16, the two layers' kernels then do the norm's work.
    """
    invariant, normed_like = bool(batch_invariant), _checked_first(x, first, first_bias, residual)
    check_linear(normed_like, w, bias, activation, None)
    check_norm(normed_like, norm_weight, eps, residual, weight_offset)
    if w.input_format == "nvfp4":  # its quantiser and its activation are kernels of their own
        x = x if first is None else linear(x, first, first_bias, batch_invariant=invariant)
        normed: Any = rms_norm(x, norm_weight, eps, residual=residual, weight_offset=weight_offset)
        y, *totals = [normed] if residual is None else normed
        y = linear(y, w, bias, activation=activation, batch_invariant=invariant)
        return (y, *totals) if totals else y
    layer = w._tiles, w._scales, bias, op_format(w, activation), w._n, invariant
    arguments: tuple[Any, ...] = *layer, norm_weight, eps, residual, weight_offset
    if first is not None:
        arguments = first._tiles, first._scales, first_bias, op_format(first, None), first._n, invariant, *arguments
    if is_eager(x, norm_weight):
        results = (run_norm_linear if first is None else _run_three)(x, *arguments)
    else:
        op = torch.ops.nvrtc_kernels.norm_linear if first is None else torch.ops.nvrtc_kernels.linear_norm_linear
        results = op(*(each.detach() if torch.is_tensor(each) else each for each in (x, *arguments)))
    y = forward_only(results[0], None, "nk.norm_linear", x, norm_weight, residual)
    return y if residual is None else (y, forward_only(results[1], None, "nk.norm_linear", x, residual))


def _checked_first(x: Tensor, first: PackedWeight | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """Gives a tensor like the norm's input."""
    if first is None and bias is None:
        return x
    if first is None or residual is None:
        raise ValueError("first_bias needs a first layer" if first is None else "a first layer needs a residual")
    check_linear(x, first, bias, None, None)
    check_tensor("residual", residual, (*x.shape[:-1], first._n), (x.dtype,), x.device)
    return residual


def _run_three(x: Tensor, *arguments: Any) -> list[Tensor]:
    """The two layers each have the arguments that follow x in run_linear()."""
    first, second, norm = arguments[:6], arguments[6:12], arguments[12:]
    if not (x.is_cuda and can_link(x, (first[3], second[3]), first[5] or second[5])):
        return run_norm_linear(run_linear(x, *first), *second, *norm)
    sizes = (first[4], x.shape[-1], first[3]), (second[4], first[4], second[3])
    before, after = (runner_of(*each, x.dtype, False, x.get_device()) for each in sizes)
    return run_linked((before, after), x, first[:3], second[:3], *norm)


def run_norm_linear(
    x: Tensor,
    tiles: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    format: str,
    n: int,
    batch_invariant: bool,
    *norm: Any,
) -> list[Tensor]:
    """`norm` is its weight, eps, residual and offset."""
    if x.is_cuda and "+" in format and not format.endswith(":"):
        runner = runner_of(n, x.shape[-1], format, x.dtype, batch_invariant, x.get_device())
        if runner.quantizes(x.numel() // x.shape[-1]):
            return quantize_in_norm(runner, x, tiles, scales, bias, *norm)
    y, *totals = run_norm(x, *norm)
    return [run_linear(y, tiles, scales, bias, format, n, batch_invariant), *totals]


def quantize_in_norm(
    runner: Runner, x: Tensor, tiles: Tensor, scales: Tensor, bias: Tensor | None, *norm: Any
) -> list[Tensor]:
    totals: list[Tensor] = []
    weight, eps, residual, offset = norm

    def quantize(address: int, input_scale: int) -> None:
        into = Quantized(norm_before(runner.problem).fp8, address, input_scale)
        totals.extend(launch_norm(x, weight, eps, residual, offset, None, into))

    return [runner.run(x, tiles, scales, bias, None, quantize), *totals]


norm_before = cache(NormProblem.before)


def _shapes_only(x: Tensor, *arguments: Any) -> list[Tensor]:
    return [shape_only(x, *arguments), *([] if arguments[-2] is None else [x.new_empty(x.shape)])]


def _three_shapes_only(x: Tensor, *arguments: Any) -> list[Tensor]:
    return _shapes_only(shape_only(x, *arguments), *arguments[6:])


_NORM = "Tensor norm_weight, float eps, Tensor? residual, float weight_offset"
_SECOND = "Tensor tiles2, Tensor scales2, Tensor? bias2, str format2, int n2, bool batch_invariant2"
define_op("norm_linear", f"({INPUTS}, {_NORM}) -> Tensor[]", run_norm_linear, _shapes_only)
define_op("linear_norm_linear", f"({INPUTS}, {_SECOND}, {_NORM}) -> Tensor[]", _run_three, _three_shapes_only)
