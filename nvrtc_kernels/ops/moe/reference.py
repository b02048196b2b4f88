"""The experts op in plain torch, for CPU tensors."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..gemm.reference import linear_reference
from .plan import tokens_per_pass, wants_fp8
from .problem import MoeProblem

Stack = tuple[Tensor, Tensor, Tensor | None]  # a PackedWeight's tiles and scales, and its bias


def activate(h: Tensor, activation: str, limit: float | None = None) -> Tensor:
    """Gated, the last dimension has the gate's values and then up's."""
    if activation == "relu2":
        return h.relu().square()
    gate, up = h.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return (functional.gelu(gate, approximate="tanh") if activation == "geglu" else functional.silu(gate)) * up


def _one(stack: Stack, expert: int) -> Stack:
    tiles, scales, bias = stack
    return tiles[expert], scales[expert], None if bias is None else bias[expert]


@torch.no_grad()
def moe_reference(problem: MoeProblem, x: Tensor, up: Stack, down: Stack, ids: Tensor, weights: Tensor) -> Tensor:
    """In float64, rounded to x's dtype after the activation and at the end."""
    inputs, top_k = x.reshape(-1, problem.hidden), ids.shape[-1]
    ids, weights = ids.flatten(), weights.flatten().double()
    y = torch.zeros_like(inputs, dtype=torch.float64, memory_format=torch.contiguous_format)
    fp8 = len(inputs) > 0 and wants_fp8(problem, tokens_per_pass(problem, len(inputs), top_k), top_k)
    multiply = partial(linear_reference, dtype=y.dtype, fp8=fp8)
    for expert in ids[(ids >= 0) & (ids < problem.experts)].unique().tolist():
        (routes,) = (ids == expert).nonzero(as_tuple=True)
        tokens = routes // top_k
        h = multiply(inputs[tokens], *_one(up, expert), problem.up_format, problem.up.n)
        h = activate(h, problem.activation, problem.limit).to(x.dtype)
        outputs = multiply(h, *_one(down, expert), problem.down_format, problem.hidden)
        y.index_add_(0, tokens, outputs * weights[routes, None])
    return y.to(x.dtype).view(x.shape)
