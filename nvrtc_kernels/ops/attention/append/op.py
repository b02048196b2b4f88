"""Updates the cache, and then restates the call as one that the attention kernels take."""

from typing import Any

import torch
from torch import Tensor

from ...arguments import require_tensor
from ...autograd import forward_only, mark_written
from ...tracing import define_op, is_eager
from .. import op as attention
from ..call import Inputs, Options, result_dtype, result_shapes
from ..problem import MAX_LENGTH
from .call import Additions, Update, check_types, describe_update
from .reference import append_reference
from .runner import launch_append


def append_and_attend(inputs: Inputs, more: Additions, options: Options, interleaved: bool, out: Tensor | None) -> Any:
    check_types(inputs, more)
    with torch.no_grad():
        if is_eager(*(tensor for tensor in (*inputs[:3], *more[:2]) if tensor is not None)):
            result, lse = _run(inputs, more, options, interleaved, out)
        else:
            shape = result_shapes(inputs.q, inputs.v)[0]
            result = inputs.q.new_empty(shape, dtype=result_dtype(inputs.q, None)) if out is None else out
            require_tensor("out", result)
            dense = inputs[: attention.DENSE_INPUTS]
            lse = torch.ops.nvrtc_kernels.attention_append(*dense, *options, *more, bool(interleaved), result)
    result = forward_only(result, out, "attention", *inputs[:4], *more[:4])
    return (result, lse) if options.return_lse else result


def _run(
    inputs: Inputs, more: Additions, options: Options, interleaved: bool, out: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    update = describe_update(inputs, more, options, interleaved, out)
    # Keys that start anywhere but at their own slot's first token are read from a view of the cache as one long row.
    is_flat = more.cache_leftpad is not None or (more.cache_batch_idx is not None and inputs.page_table is None)
    rows = _slot_rows(inputs.k, inputs.v) if is_flat else 0
    if update.batch and not inputs.q.is_meta:
        slot_rows = (rows or inputs.k.shape[1]) * (is_flat and inputs.page_table is None)
        q, extents = _append(inputs, more, update, slot_rows)
        if more.k is not None:
            mark_written(inputs[1:3])
    else:
        q, extents = inputs.q, inputs.q.new_zeros(2 * update.batch + 1, dtype=torch.int32)
    lengths, starts = extents[: update.batch], extents[update.batch :]
    k, v, table = inputs.k, inputs.v, inputs.page_table
    if table is not None and more.cache_batch_idx is not None:
        table = table[more.cache_batch_idx.clamp(0, update.slots - 1)]
    if is_flat:
        if table is not None:
            table = _pages_of_one(table, starts[:-1], k.shape[1], rows or k.shape[1])
        k, v = (_flat(cache, rows) if table is None else _flat(cache, rows)[:, None] for cache in (k, v))
    k_starts = starts if is_flat and table is None else None
    inputs = inputs._replace(q=q, k=k, v=v, cu_seqlens_k=k_starts, seqused_k=lengths, page_table=table)
    return attention.run_on_any_device(inputs, options._replace(cache_seqlens=None), out)


def _append(inputs: Inputs, more: Additions, update: Update, slot_rows: int) -> tuple[Tensor, Tensor]:
    return (launch_append if inputs.q.is_cuda else append_reference)(inputs, more, update, slot_rows)


def _slot_rows(k: Tensor, v: Tensor) -> int:
    """How many tokens apart both caches' slots or pages are, or 0 if no whole number says it."""
    rows = k.stride(0) // max(k.stride(1), 1)
    fits = k.shape[1] <= rows and len(k) * rows <= MAX_LENGTH and k.numel() > 0
    if fits and all(cache.stride(0) == rows * cache.stride(1) for cache in (k, v)):
        return rows
    if (tokens := len(k) * k.shape[1]) > MAX_LENGTH:
        raise ValueError(
            f"with cache_batch_idx or cache_leftpad, a cache holds at most {MAX_LENGTH} tokens: not {tokens}"
        )
    return 0


def _flat(cache: Tensor, rows: int) -> Tensor:
    """A copy if `rows` is 0."""
    if not rows:
        return cache.flatten(0, 1)
    return cache.as_strided(((len(cache) - 1) * rows + cache.shape[1], *cache.shape[2:]), cache.stride()[1:])


def _pages_of_one(table: Tensor, paddings: Tensor, page_size: int, page_rows: int) -> Tensor:
    capacity = table.shape[1] * page_size
    keys = (paddings[:, None] + torch.arange(capacity, device=table.device)).clamp_(max=capacity - 1)
    return (table.gather(1, keys // page_size) * page_rows + keys % page_size).int()


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Inputs, Additions, Options, bool, Tensor]:
    *more, interleaved, out = arguments[attention.LEADING :]
    inputs, options = attention.unflatten(arguments)
    return inputs, Additions(*more), options, interleaved, out


def _op(*arguments: Any) -> Tensor:
    *_, options, _, out = call = _unflatten(arguments)
    lse = _run(*call)[1]
    return lse if lse is not None and options.return_lse else out.new_empty(0, dtype=torch.float32)


_CACHES = attention.SIGNATURE.replace("Tensor k, Tensor v", "Tensor(a!) k_cache, Tensor(b!) v_cache")
_MORE = ", ".join(f"Tensor? {name}" for name in Additions._fields)
define_op(
    "attention_append",
    f"({_CACHES}, {_MORE}, bool rotary_interleaved, Tensor(c!) out) -> Tensor",
    _op,
    lambda *arguments: attention.fake(*arguments)[1],
)
