"""nk.norm_linear: a norm and the linear layer after it, with the bits of the two ops in fewer launches."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...quant.packed import PackedWeight
from ..autograd import forward_only
from ..rowwise.op import check_norm, rms_norm, run_norm
from ..rowwise.plan import NormProblem
from ..rowwise.runner import Quantized, launch_norm
from ..tracing import define_op, is_eager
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
    batch_invariant: bool = False,
) -> Any:
    """nk.linear of nk.rms_norm, with the same bits. With a residual it returns (y, total). Forward only.

    Where the layer takes FP8 activations, the norm's kernel quantises them.
    """
    check_linear(x, w, bias, activation, None)
    check_norm(x, norm_weight, eps, residual, weight_offset)
    if w.input_format == "nvfp4":  # its quantiser and its activation are kernels of their own
        normed: Any = rms_norm(x, norm_weight, eps, residual=residual, weight_offset=weight_offset)
        y, *totals = [normed] if residual is None else normed
        y = linear(y, w, bias, activation=activation, batch_invariant=batch_invariant)
        return (y, *totals) if totals else y
    layer = w._tiles, w._scales, bias, op_format(w, activation), w._n, bool(batch_invariant)
    arguments: tuple[Any, ...] = x, *layer, norm_weight, eps, residual, weight_offset
    if is_eager(x, norm_weight):
        results = run_norm_linear(*arguments)
    else:
        results = torch.ops.nvrtc_kernels.norm_linear(
            *(each.detach() if torch.is_tensor(each) else each for each in arguments)
        )
    y = forward_only(results[0], None, "nk.norm_linear", x, norm_weight, residual)
    return y if residual is None else (y, forward_only(results[1], None, "nk.norm_linear", x, residual))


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


_NORM = "Tensor norm_weight, float eps, Tensor? residual, float weight_offset"
define_op("norm_linear", f"({INPUTS}, {_NORM}) -> Tensor[]", run_norm_linear, _shapes_only)
