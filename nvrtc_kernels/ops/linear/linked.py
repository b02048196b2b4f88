"""Two linear layers with a residual and a norm between them, as templates/linear/link.cu.j2 runs them."""

from typing import Any

import torch
from torch import Tensor

from ...quant.formats import ceil_div
from ..arguments import dense
from .rule import SKINNY_TOKENS
from .runner import Runner

Layer = tuple[Tensor, Tensor, Tensor | None]  # its tiles, scales and bias


def can_link(x: Tensor, formats: tuple[str, str], batch_invariant: bool) -> bool:
    """In fp16, values could overflow before the norm's factor. A batch-invariant call has one way for every size."""
    is_small = 0 < x.numel() <= SKINNY_TOKENS[-1] * x.shape[-1]
    has_kernels = "w4a4" not in formats and ":" not in formats[0] and not formats[1].endswith(":")
    return is_small and has_kernels and x.dtype == torch.bfloat16 and not batch_invariant


def run_linked(runners: tuple[Runner, Runner], x: Tensor, first: Layer, second: Layer, *norm: Any) -> list[Tensor]:
    """`norm` is its weight, eps, residual and offset. Gives y and the total."""
    weight, eps, residual, offset = norm
    weight, residual, total = dense(weight), dense(residual), residual.new_empty(residual.shape)
    squares = x.new_empty(x.numel() // x.shape[-1] * ceil_div(total.shape[-1], 64) * 4, dtype=torch.float32)
    tensors = (each.data_ptr() for each in (squares, total, residual, weight))
    scaled = runners[0].run(x, *first, None, None, (*tensors, weight.dtype is torch.float32, offset, 0, False))
    return [runners[1].run(scaled, *second, None, None, (squares.data_ptr(), 0, 0, 0, 0, 0, eps, True)), total]
