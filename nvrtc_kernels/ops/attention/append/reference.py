"""The append in plain torch, for CPU tensors."""

import torch
from torch import Tensor

from ....quant.packed import TORCH_DTYPES
from ..call import Inputs
from ..checks import FP8
from ..reference import descale_of
from .call import Additions, Update


def append_reference(inputs: Inputs, more: Additions, update: Update, slot_rows: int) -> tuple[Tensor, Tensor]:
    """Returns the queries, and the extents as the kernel writes them."""
    dtype, cos, sin = TORCH_DTYPES[update.problem.dtype], more.rotary_cos, more.rotary_sin
    q = inputs.q if cos is None else inputs.q.to(dtype, copy=True)
    extents = torch.zeros(2 * update.batch + 1, dtype=torch.int32)
    for b in range(update.batch):
        slot, cached = _item(more.cache_batch_idx, b, b), max(_item(inputs.seqused_k, b, update.length), 0)
        news = [_own(each, more.cu_seqlens_k_new, b).double() for each in more[:2] if each is not None]
        if cos is not None and sin is not None:
            first, own = _item(more.rotary_seqlens, b, cached), _own(q, inputs.cu_seqlens_q, b)
            own.copy_(_rotated(own.double(), cos, sin, first + update.masked * torch.arange(len(own)), update))
            news[0] = _rotated(news[0], cos, sin, first + torch.arange(len(news[0])), update)
        if not 0 <= slot < update.slots:
            continue
        keys = torch.arange(cached, max(cached, min(cached + len(news[0]), update.capacity)) if news else cached)
        for cache, new, descale in zip(inputs[1:3], news, inputs[10:12], strict=False):
            if cache.dtype == FP8 and more.k is not None and more.k.dtype != FP8:
                factors = torch.as_tensor(descale_of(descale, b, new.shape[1]), dtype=torch.float32)
                new = new.float() / factors.view(-1, 1)
            _store(cache, new[: len(keys)], slot, keys, inputs.page_table)
        padding = min(max(_item(more.cache_leftpad, b, 0), 0), update.capacity)
        extents[b] = max(min(cached + len(keys), update.capacity) - padding, 0)
        extents[update.batch + b] = slot * slot_rows + padding
    return q, extents


def _item(tensor: Tensor | None, b: int, default: int) -> int:
    return default if tensor is None else int(tensor[b])


def _own(tokens: Tensor, starts: Tensor | None, b: int) -> Tensor:
    return tokens[b] if starts is None else tokens[slice(*starts[b : b + 2].clamp(min=0).tolist())]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, update: Update) -> Tensor:
    half, known = cos.shape[1], (positions >= 0) & (positions < len(cos))
    cosines, sines = x.new_full((2, len(x), 1, half), torch.nan)
    cosines[known, 0], sines[known, 0] = (table[positions[known]].double() for table in (cos, sin))
    turning = x[..., : 2 * half]
    a, b = (turning[..., ::2], turning[..., 1::2]) if update.interleaved else turning.split([half, half], -1)
    pairs = torch.stack([a * cosines - b * sines, b * cosines + a * sines], -1 if update.interleaved else -2)
    return torch.cat([pairs.flatten(-2), x[..., 2 * half :]], -1)


def _store(cache: Tensor, rows: Tensor, slot: int, keys: Tensor, table: Tensor | None) -> None:
    outer = torch.full_like(keys, slot) if table is None else table[slot, keys // cache.shape[1]].long()
    inside = (outer >= 0) & (outer < len(cache))
    rows = rows.clamp(-448, 448) if cache.dtype == FP8 else rows
    cache[outer[inside], keys[inside] % max(cache.shape[1], 1)] = rows[inside].to(cache.dtype)
