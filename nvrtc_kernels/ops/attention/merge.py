"""nk.merge_state: joins the attention results over two sets of keys."""

from functools import cache

import torch
from torch import Tensor

from ...jit import driver
from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...quant.autocast import without_autocast
from ...quant.formats import ceil_div, dtype_name
from ..arguments import check_tensor, has_aligned_rows, require_distinct_elements, require_tensor
from ..autograd import forward_only, mark_written
from ..tracing import define_op, is_eager
from .plan import merge_programs
from .problem import MergeProblem


def merge_state(
    o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, out: Tensor | None = None, out_lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(out, lse) over both parts' keys, from outputs [T, H, Dv] and float32 LSEs [T, H].

    A part whose LSE is infinite has no keys, and its output is never used. `out` and `out_lse` may be the inputs.
    """
    require_tensor("o_a", o_a)
    if o_a.dim() != 3:
        raise ValueError(f"o_a must have shape [tokens, heads, head_dim], not {list(o_a.shape)}")
    shape, device = o_a.shape, o_a.device
    check_tensor("o_a", o_a, shape, (torch.bfloat16, torch.float16), device)
    check_tensor("o_b", o_b, shape, (o_a.dtype,), device)
    check_tensor("lse_a", lse_a, shape[:2], (torch.float32,), device)
    check_tensor("lse_b", lse_b, shape[:2], (torch.float32,), device)
    for name, given, like in (("out", out, o_a), ("out_lse", out_lse, lse_a)):
        if given is not None:
            check_tensor(name, given, like.shape, (like.dtype,), device)
            require_distinct_elements(name, given)
    if is_eager(o_a, o_b):
        merged, lse = _run(o_a, lse_a, o_b, lse_b, out)
    else:
        merged, lse = torch.ops.nvrtc_kernels.merge_state(o_a.detach(), lse_a.detach(), o_b.detach(), lse_b.detach())
    if out is merged:
        mark_written(out)
    elif out is not None:
        merged = out.copy_(merged)
    if o_a.requires_grad or o_b.requires_grad:
        merged = forward_only(merged, out, "nk.merge_state", o_a, o_b)
    return merged, lse if out_lse is None else out_lse.copy_(lse)


def _run(o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if o_a.is_cuda:
        return launch_merge(o_a, lse_a, o_b, lse_b, out)
    MergeProblem(o_a.shape[2], dtype_name(o_a.dtype))
    return _reference(o_a, lse_a, o_b, lse_b)


@torch.no_grad()
@without_autocast
def _reference(o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    lses = torch.stack([lse_a, lse_b]).double()
    empty = lses.isinf()
    lse = lses.masked_fill_(empty, -torch.inf).logsumexp(0)
    parts = (lses - lse).exp()[..., None] * torch.stack([o_a, o_b])
    return parts.masked_fill_(empty[..., None], 0).sum(0).to(o_a.dtype).contiguous(), lse.float().contiguous()


@cache
def merge_kernel(value_dim: int, dtype: torch.dtype, device: int) -> Kernel:
    problem, target = MergeProblem(value_dim, dtype_name(dtype)), driver.device_target(device)
    return Kernel(merge_programs(problem, target)[0], device, Request("merge_state", problem, target))


def launch_merge(o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, out: Tensor | None) -> tuple[Tensor, Tensor]:
    (tokens, heads, value_dim), device = o_a.shape, o_a.get_device()
    kernel = merge_kernel(value_dim, o_a.dtype, device)
    o_a, o_b = (o if has_aligned_rows(o) else o.clone(memory_format=torch.contiguous_format) for o in (o_a, o_b))
    if out is None or not has_aligned_rows(out) or any(_collides(out, part) for part in (o_a, o_b, lse_a, lse_b)):
        out = o_a.new_empty(o_a.shape)
    lse = lse_a.new_empty(tokens, heads)
    if pieces := out.numel() // 8:
        views = [x for view in (o_a, o_b, out, lse_a, lse_b) for x in (view.data_ptr(), *view.stride()[:2])]
        ctas = ceil_div(pieces, kernel.program.threads)
        kernel.launch(ctas, current_stream(device), (*views, lse.data_ptr(), tokens * heads, heads))
    return out, lse


def _collides(out: Tensor, part: Tensor) -> bool:
    """Each thread reads its values before it writes them, so the very same view is safe."""
    same_memory = out.untyped_storage().data_ptr() == part.untyped_storage().data_ptr()
    return same_memory and (out.data_ptr(), out.stride()) != (part.data_ptr(), part.stride())


def _fake(o_a: Tensor, lse_a: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return o_a.new_empty(o_a.shape), lse_a.new_empty(lse_a.shape)


define_op("merge_state", "(Tensor o_a, Tensor lse_a, Tensor o_b, Tensor lse_b) -> (Tensor, Tensor)", _run, _fake)
