"""nk.route: the argument checks, its two halves for the engine plugins, and the torch op that tracing sees."""

from functools import cache

import torch
from torch import Tensor

from ...quant.formats import dtype_name
from ...quant.packed import DTYPE_NAMES
from ..arguments import check_tensor, require_tensor
from ..autograd import forward_only
from ..tracing import define_op, is_eager
from .plan import RouterProblem
from .runner import Runner
from .selection import Selection

MAX_TOKENS = 2**24
Results = tuple[Tensor, Tensor, Tensor]  # the ids, their weights, and the logits


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    scoring: str = "softmax",
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """(topk_ids, topk_weights) for nk.moe, from x [..., H] and a router's weight [E, H]. Forward only.

    The scores are the "softmax" or the "sigmoid" of x @ weight.T + bias, in fp32. `selection_bias` is added to them
    only to choose the experts, which come from the best `top_groups` of `groups`. The weights are the chosen scores,
    over their sum if `renormalize`, times `scale`.
    """
    how = Selection(top_k, scoring, groups, groups if top_groups is None else top_groups, bool(renormalize), scale)
    _check(x, weight, bias, selection_bias)
    how.check(len(weight))
    ids, weights, _ = route_with_logits(x, weight, bias, selection_bias, how)
    return ids, forward_only(weights, None, "nk.route", x, weight, bias)


def route_with_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, selection_bias: Tensor | None, how: Selection
) -> Results:
    if is_eager(x, weight):
        return _run(x, weight, bias, selection_bias, *how)
    tensors = (each if each is None else each.detach() for each in (x, weight, bias, selection_bias))
    found: Results = torch.ops.nvrtc_kernels.route(*tensors, *how)
    return found


def _check(x: Tensor, weight: Tensor, *biases: Tensor | None) -> None:
    require_tensor("x", x)
    require_tensor("weight", weight)
    if x.dtype not in DTYPE_NAMES:
        raise TypeError(f"x must have dtype torch.bfloat16 or torch.float16, not {x.dtype}")
    if not x.dim() or weight.dim() != 2:
        raise ValueError(f"x must be [..., H] and weight [E, H], not {list(x.shape)} and {list(weight.shape)}")
    check_tensor("weight", weight, (len(weight), x.shape[-1]), (x.dtype,), x.device)
    for name, bias in zip(("bias", "selection_bias"), biases, strict=True):
        if bias is not None:
            check_tensor(name, bias, (len(weight),), (x.dtype, torch.float32), x.device)


@cache
def problem_of(experts: int, hidden: int, dtype: torch.dtype) -> RouterProblem:
    return RouterProblem(experts, hidden, dtype_name(dtype))


@cache
def runner_of(problem: RouterProblem, device: int) -> Runner:
    return Runner(problem, device)


def logits_of(problem: RouterProblem, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In fp32."""
    if x.numel() > MAX_TOKENS * problem.hidden:
        raise ValueError(f"x has {x.numel() // problem.hidden} tokens; the limit is {MAX_TOKENS}")
    if x.is_cuda:
        return runner_of(problem, x.get_device()).logits(x, weight, bias)
    with torch.no_grad():
        return (x.double() @ weight.double().T + (0 if bias is None else bias)).float()


def top_k_of(
    problem: RouterProblem, logits: Tensor, how: Selection, bias: Tensor | None, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The logits and the bias are fp32 or have the problem's dtype. `padding` marks tokens that get no experts."""
    if logits.is_cuda:
        return runner_of(problem, logits.get_device()).top_k(logits, how, bias, padding)
    return how.reference(logits, bias, padding)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, selection_bias: Tensor | None, *how: object) -> Results:
    problem = problem_of(*weight.shape, x.dtype)
    logits = logits_of(problem, x, weight, bias)
    return *top_k_of(problem, logits, Selection._make(how), selection_bias), logits


def _shapes_only(x: Tensor, weight: Tensor, bias: object, selection_bias: object, top_k: int, *_: object) -> Results:
    weights, logits = (x.new_empty((*x.shape[:-1], width), dtype=torch.float32) for width in (top_k, len(weight)))
    return torch.empty_like(weights, dtype=torch.int32), weights, logits


_INPUTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? selection_bias, "
    "int top_k, str scoring, int groups, int top_groups, bool renormalize, float scale"
)
define_op("route", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _run, _shapes_only)
