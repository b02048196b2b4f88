"""Such a call's further arguments, and their checks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import check_tensor, require_distinct_elements, require_tensor
from ..call import Inputs, Options, result_dtype
from ..checks import check_ranks, describe
from ..problem import MAX_LENGTH, AttentionProblem

_INT = (torch.int32,)
_ROTARY_STEP = 16


class Additions(NamedTuple):
    """In `Inputs`, k and v are the caches."""

    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cu_seqlens_k_new: Tensor | None
    rotary_seqlens: Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None


@dataclass(frozen=True)
class Update:
    problem: AttentionProblem
    batch: int
    slots: int  # the sequences that the cache has room for
    capacity: int  # of each, in tokens
    length: int  # of every sequence, unless a tensor gives them
    interleaved: bool
    masked: bool


def check_types(inputs: Inputs, more: Additions) -> None:
    check_ranks(inputs)
    for name, tensor in zip(Additions._fields, more, strict=True):
        if tensor is not None:
            require_tensor(name, tensor)
    for first, second in (("k", "v"), ("rotary_cos", "rotary_sin")):
        if (getattr(more, first) is None) != (getattr(more, second) is None):
            raise ValueError(f"give both {first} and {second}, or neither")
    if more.k is None and more.rotary_cos is not None:
        raise ValueError("rotary_cos and rotary_sin need new keys to append, as k and v")


def describe_update(inputs: Inputs, more: Additions, options: Options, interleaved: bool, out: Tensor | None) -> Update:
    """Checks the whole call, so that a bad one leaves the caches as they were."""
    q, k_cache, v_cache, table = *inputs[:3], inputs.page_table
    batch = len(q) if inputs.cu_seqlens_q is None else max(inputs.cu_seqlens_q.numel() - 1, 0)
    slots, one_each = len(k_cache if table is None else table), inputs
    if more.cache_batch_idx is not None:
        if not slots:
            raise ValueError("cache_batch_idx was given, but the cache has room for no sequence")
        check_tensor("v_cache", v_cache, (*k_cache.shape[:-1], v_cache.shape[-1]), (k_cache.dtype,), q.device)
        by_slot = {"k": k_cache, "v": v_cache} if table is None else {"page_table": table}
        one_each = inputs._replace(**{name: x[:1].expand(batch, *x.shape[1:]) for name, x in by_slot.items()})
    problem, sizes = describe(one_each, options._replace(cache_seqlens=None), out)
    for name in ("cache_batch_idx", "cache_leftpad", "rotary_seqlens"):
        if (tensor := getattr(more, name)) is not None and (name != "rotary_seqlens" or more.rotary_cos is not None):
            check_tensor(name, tensor, (batch,), _INT, q.device)
    length = sizes.most_keys if options.cache_seqlens is None else options.cache_seqlens
    if not isinstance(length, int) or length < 0:
        raise TypeError(f"cache_seqlens must be an int32 tensor or an integer from 0 up, not {length!r:.80}")

    added = 0
    if more.k is not None and more.v is not None:
        if inputs.seqused_k is None and options.cache_seqlens is None:
            raise ValueError("appending k and v needs cache_seqlens, which says where they go")
        _check_new_tokens(inputs, more.k, more.v, more.cu_seqlens_k_new, batch, result_dtype(q, out))
        added = more.k.shape[1] if more.cu_seqlens_k_new is None else 0
    if inputs.seqused_k is None and length + added > sizes.most_keys:
        raise ValueError(f"cache_seqlens is {length}, with {added} new tokens, but the cache holds {sizes.most_keys}")
    if more.rotary_cos is not None and more.rotary_sin is not None:
        _check_tables(more.rotary_cos, more.rotary_sin, q, result_dtype(q, out))
    masked = options.left >= 0 or options.right >= 0 or options.attention_chunk > 0
    return Update(problem, batch, slots, sizes.most_keys, length, bool(interleaved), masked)


def _check_new_tokens(
    inputs: Inputs, k: Tensor, v: Tensor, starts: Tensor | None, batch: int, dtype: torch.dtype
) -> None:
    layout = "batch, new tokens" if starts is None else "all new tokens"
    if k.dim() != layout.count(",") + 3:
        raise ValueError(f"the new k must have shape [{layout}, heads, head_dim] here, not {list(k.shape)}")
    if starts is not None:
        check_tensor("cu_seqlens_k_new", starts, (batch + 1,), _INT, inputs.q.device)
    tokens = (batch, k.shape[1]) if starts is None else (len(k),)
    check_tensor("the new k", k, (*tokens, *inputs.k.shape[2:]), (dtype, inputs.k.dtype), inputs.q.device)
    check_tensor("the new v", v, (*tokens, *inputs.v.shape[2:]), (k.dtype,), inputs.q.device)
    if (rows := math.prod(k.shape[:-1])) > MAX_LENGTH:
        raise ValueError(f"the call has {rows} new tokens times heads; the limit is {MAX_LENGTH}")
    require_distinct_elements("k_cache", inputs.k)
    require_distinct_elements("v_cache", inputs.v)


def _check_tables(cos: Tensor, sin: Tensor, q: Tensor, dtype: torch.dtype) -> None:
    if cos.dim() != 2 or 2 * cos.shape[1] % _ROTARY_STEP or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos must have shape [positions, rotary_dim / 2], for a rotary_dim that is a multiple of "
            f"{_ROTARY_STEP} up to the head dim of {q.shape[-1]}, not {list(cos.shape)}"
        )
    check_tensor("rotary_cos", cos, cos.shape, (dtype, torch.float32, q.dtype), q.device)
    check_tensor("rotary_sin", sin, cos.shape, (cos.dtype,), q.device)
