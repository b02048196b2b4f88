"""The ops have no backward pass. These keep autograd from giving a wrong gradient without a word."""

from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .tracing import define_op

# A kernel writes through a pointer, which autograd does not see. It must, in case it saved that tensor.
mark_written = torch.autograd.graph.increment_version


def forward_only(result: Tensor, out: Tensor | None, op: str, *inputs: Tensor | None) -> Tensor:
    """Makes a backward pass through `result` raise. Otherwise it would follow a residual path alone, and be wrong."""
    for tensor in inputs if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            zero = _NoBackward.apply(tensor, op)
            result = result + zero if out is None else out.add_(zero)
    return result


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, op: str) -> Tensor:
        context.op, context.shape, context.dtype = op, tensor.shape, tensor.dtype
        return tensor.new_full((), -0.0, dtype=torch.float32)  # adding it changes no bit

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """torch.compile traces this with the forward pass, so the refusal is an op that raises only when it runs."""
        return torch.ops.nvrtc_kernels.no_backward(gradient, context.op).to(context.dtype).expand(context.shape), None


def _refuse(gradient: Tensor, op: str) -> Tensor:
    raise UnsupportedError(f"{op} has no backward pass; detach its inputs if no gradient should flow through it")


define_op("no_backward", "(Tensor gradient, str op) -> Tensor", _refuse, lambda gradient, _: torch.empty_like(gradient))
