"""The experts op in plain torch, for CPU tensors."""

from functools import partial

import torch
from torch import Tensor

from ..gemm.reference import linear_reference
from .plan import tokens_per_pass, wants_fp8
from .problem import MoeProblem

Stack = tuple[Tensor, Tensor]  # a PackedWeight's tiles and scales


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
        h = multiply(inputs[tokens], up[0][expert], up[1][expert], None, problem.up_format, problem.up.n)
        if problem.gated:
            h = torch.nn.functional.silu(h[:, : problem.width]) * h[:, problem.width :]
        else:
            h = h.relu().square()
        outputs = multiply(h.to(x.dtype), down[0][expert], down[1][expert], None, problem.down_format, problem.hidden)
        y.index_add_(0, tokens, outputs * weights[routes, None])
    return y.to(x.dtype).view(x.shape)
