"""nk.moe: the argument checks, the eager path, and the torch ops that tracing sees."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...quant.inputs import split_op_format
from ...quant.packed import DTYPE_NAMES, PackedWeight, require_packed
from ..arguments import check_input, check_out, check_tensor
from ..autograd import forward_only, mark_written
from ..tracing import call_op, define_op_with_out, is_eager
from .plan import MAX_TOP_K
from .problem import MoeProblem, check_limit, rows_per_output
from .reference import moe_reference
from .runner import Runner


@cache
def _problem(experts: int, hidden: int, width: int, up: str, down: str, *options: Any) -> MoeProblem:
    """From the formats as the torch ops are told them."""
    (up, input_format), (down, _) = split_op_format(up), split_op_format(down)
    activation, dtype, invariant, limit, has_bias = options
    return MoeProblem(experts, hidden, width, up, down, activation, dtype, invariant, input_format, limit, has_bias)


@cache
def _runner(device: int, *fields: Any) -> Runner:
    return Runner(_problem(*fields), device)


def moe(
    x: Tensor,
    w_up: PackedWeight,
    w_down: PackedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "swiglu",
    limit: float | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """For each token of x [..., H], the weighted sum of its experts' down(activation(up(x))). Forward only.

    `w_up` is an [E, I, H] stack for "relu2". For "swiglu", "swiglu_oai" and "geglu" it is [E, 2I, H]: the gate rows,
    then the up rows. `w_down` is [E, H, I]. A bias has a value for each row of its stack. `limit` clamps a SwiGLU's
    gate from above and its up from both sides. `topk_ids` and `topk_weights` are [..., top_k]. An id outside 0 to
    E - 1, such as -1, adds nothing. With `batch_invariant`, a token's bits are the same in every call.
    """
    _check_stacks(w_up, w_down, activation)
    _check_tensors(x, w_up, topk_ids, topk_weights, out)
    stacks = (w_up._tiles, w_up._scales, w_down._tiles, w_down._scales)
    arguments = (*stacks, w_down._k, w_up._op_format, w_down._op_format, activation, bool(batch_invariant))
    is_plain = limit is None and up_bias is None and down_bias is None
    terms = () if is_plain else _checked_terms(w_up, w_down, activation, limit, up_bias, down_bias)
    if is_eager(x, topk_ids, topk_weights):
        y = _run(x, topk_ids, topk_weights, *arguments, *terms, out=out)
    else:
        name = "moe" if is_plain else "moe_with_terms"
        y = call_op(name, x.detach(), topk_ids, topk_weights.detach(), *arguments, *terms, out=out)
    return forward_only(y, out, "nk.moe", x, topk_weights) if x.requires_grad or topk_weights.requires_grad else y


def preload_experts(
    w_up: PackedWeight,
    w_down: PackedWeight,
    activation: str,
    batch_invariant: bool,
    limit: float | None,
    has_bias: bool,
) -> None:
    _check_stacks(w_up, w_down, activation)
    check_limit(limit, activation)
    if w_up.device.type == "cuda":
        options = (w_up._op_format, w_down._op_format, activation, DTYPE_NAMES[w_up._dtype], batch_invariant)
        _runner(w_up.device.index, *w_down.shape, *options, limit, has_bias).load_all()


def _checked_terms(
    w_up: PackedWeight, w_down: PackedWeight, activation: str, limit: float | None, *biases: Tensor | None
) -> tuple[Any, ...]:
    """The limit and the two biases, as _run takes them."""
    check_limit(limit, activation)
    for name, w, bias in zip(("up_bias", "down_bias"), (w_up, w_down), biases, strict=True):
        if bias is not None:
            check_tensor(name, bias, (w._experts, w._n), (torch.float32, w._dtype), w._tiles.device)
    return None if limit is None else float(limit), *(bias if bias is None else bias.detach() for bias in biases)


def _check_stacks(w_up: PackedWeight, w_down: PackedWeight, activation: str) -> None:
    for name, w in (("w_up", w_up), ("w_down", w_down)):
        require_packed(w, name)
        if not w._experts:
            raise ValueError(f"{name} must be an [E, N, K] stack of experts, but its shape is {list(w.shape)}")
    wanted = [w_down._experts, w_down._k * rows_per_output(activation), w_down._n]
    if [w_up._experts, w_up._n, w_up._k] != wanted:
        raise ValueError(
            f"with w_down of shape {list(w_down.shape)} and activation {activation!r}, "
            f"w_up must have shape {wanted}, not {list(w_up.shape)}"
        )
    if w_up._dtype != w_down._dtype:
        raise TypeError(f"w_up was packed for dtype {w_up._dtype}, but w_down for {w_down._dtype}")
    if w_up._inputs.name != w_down._inputs.name:
        raise ValueError(
            f"w_up was packed with input_format={w_up.input_format!r}, but w_down with {w_down.input_format!r}; "
            "both stacks need the same"
        )
    if w_up._tiles.device != w_down._tiles.device:
        raise ValueError(f"w_up is on device {w_up.device}, but w_down is on {w_down.device}")


def _check_tensors(x: Tensor, w_up: PackedWeight, ids: Tensor, weights: Tensor, out: Tensor | None) -> None:
    check_input(x, w_up)
    if not isinstance(ids, Tensor):
        raise TypeError(f"topk_ids must be a tensor, not {type(ids).__name__}")
    shape, device = ids.shape, x.device
    if not shape or not 1 <= shape[-1] <= MAX_TOP_K:
        raise ValueError(f"topk_ids has shape {list(shape)}, but its last dimension must be from 1 to {MAX_TOP_K}")
    check_tensor("topk_ids", ids, (*x.shape[:-1], shape[-1]), (torch.int32, torch.int64), device)
    check_tensor("topk_weights", weights, shape, (torch.float32, x.dtype), device)
    if out is not None:
        check_out(out, x.shape, x)


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up_tiles: Tensor,
    up_scales: Tensor,
    down_tiles: Tensor,
    down_scales: Tensor,
    width: int,
    up_format: str,
    down_format: str,
    activation: str,
    batch_invariant: bool,
    limit: float | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    up = up_tiles, up_scales, up_bias if up_bias is None else up_bias.contiguous()
    down = down_tiles, down_scales, down_bias if down_bias is None else down_bias.contiguous()
    options = activation, DTYPE_NAMES[x.dtype], batch_invariant, limit, up_bias is not None or down_bias is not None
    fields = (up_tiles.shape[0], x.shape[-1], width, up_format, down_format, *options)
    if out is not None:
        mark_written(out)
    if x.is_cuda:
        return _runner(x.get_device(), *fields).run(x, up, down, ids, weights, out)
    y = _shape_only(x) if x.is_meta else moe_reference(_problem(*fields), x, up, down, ids, weights)
    return y if out is None else out.copy_(y)


def _shape_only(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


_INPUTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor up_tiles, Tensor up_scales, Tensor down_tiles, Tensor down_scales, "
    "int width, str up_format, str down_format, str activation, bool batch_invariant"
)
define_op_with_out("moe", _INPUTS, _run, _shape_only)
define_op_with_out("moe_with_terms", f"{_INPUTS}, float? limit, Tensor? up_bias, Tensor? down_bias", _run, _shape_only)
