"""Attention in plain torch, for CPU tensors."""

import torch
from torch import Tensor

from .call import Inputs, Options
from .checks import Sizes, has_scaled_v, is_uniform
from .problem import SCALE_COLUMNS

_MOST_SCORES = 2**22  # held at once


@torch.no_grad()
def attention_reference(inputs: Inputs, options: Options, sizes: Sizes, out: Tensor, lse: Tensor) -> None:
    """Accumulates in float64, so that a row's result all but never depends on the rest of the call."""
    q, qv, kv_heads = inputs.q, inputs.qv, inputs.k.shape[-2]
    chosen, counts = inputs.gather_kv_indices, inputs.gather_kv_valid_length
    descales = inputs.q_descale, inputs.k_descale, None if has_scaled_v(inputs) else inputs.v_descale
    for b in range(sizes.batch):
        rows = _tokens(b, inputs.cu_seqlens_q, inputs.seqused_q, sizes.most_queries)
        keys = _tokens(b, inputs.cu_seqlens_k, inputs.seqused_k, sizes.most_keys, paged=inputs.page_table is not None)
        q_descale, k_descale, v_descale = (descale_of(descale, b, kv_heads) for descale in descales)
        sequence = b if inputs.cu_seqlens_q is None else ...
        if chosen is None:
            key, step = torch.arange(len(keys)), max(1, _MOST_SCORES // (q.shape[-2] * max(len(keys), 1)))
            k, v = _keys_and_values(inputs, b, keys, key)
        else:
            step = 1
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            here = slice(part.start, part.stop)
            positions = torch.arange(first, first + len(part))[:, None] + len(keys) - len(rows)
            if chosen is not None:
                count = sizes.top_k if counts is None else max(int(counts[sequence][part.start]), 0)
                key = chosen[sequence][part.start, :count].long()
                key = key[(key >= 0) & (key < len(keys)) & _visible(positions, key, options)[0]]
                k, v = _keys_and_values(inputs, b, keys, key)
            scores = _scores(q[sequence][here], k)
            if qv is not None:
                scores += _scores(qv[sequence][here], v)
            scores *= sizes.scale * q_descale * k_descale
            if options.softcap:
                scores = options.softcap * torch.tanh(scores / options.softcap)
            scores.masked_fill_(~_visible(positions, key, options), -torch.inf)
            total = scores.logsumexp(-1)
            if inputs.sinks is not None:
                total = torch.logaddexp(total, inputs.sinks.double().view(kv_heads, -1, 1))
            probs = (scores - total.clamp(min=-1e300)[..., None]).exp()
            out[sequence][here] = torch.einsum("hgqk,khd->qhgd", probs * v_descale, v).flatten(1, 2)
            lse[sequence][:, here] = total.flatten(0, 1)


def _tokens(b: int, starts: Tensor | None, lengths: Tensor | None, most: int, paged: bool = False) -> range:
    start, length = (0, most) if starts is None else (int(starts[b]), int(starts[b + 1] - starts[b]))
    start = 0 if paged else min(max(start, 0), most)
    return range(start, start + min(max(length if lengths is None else int(lengths[b]), 0), most - start))


def _keys_and_values(inputs: Inputs, b: int, keys: range, key: Tensor) -> tuple[Tensor, Tensor]:
    k, v = (_gather(cache, b, keys, key, inputs) for cache in (inputs.k, inputs.v))
    if has_scaled_v(inputs) and inputs.v_descale is not None:
        scales = _gather(inputs.v_descale, b, keys, key, inputs).repeat_interleave(SCALE_COLUMNS, -1)
        v = (v * scales).float().to(inputs.k.dtype).double()
    return k, v


def _gather(cache: Tensor, b: int, keys: range, key: Tensor, inputs: Inputs) -> Tensor:
    if inputs.page_table is None:
        return (cache[b] if inputs.cu_seqlens_k is None else cache)[keys.start + key].double()
    pages, page_size = cache.shape[:2]
    page = inputs.page_table[b, key // page_size]
    if len(outside := page[(page < 0) | (page >= pages)]):
        raise ValueError(f"page_table names page {int(outside[0])} for sequence {b}, but the cache has {pages} pages")
    return cache[page, key % page_size].double()


def descale_of(descale: Tensor | None, b: int, kv_heads: int) -> Tensor | float:
    if descale is None:
        return 1.0
    return float(descale.flatten()[0]) if is_uniform(descale) else descale[b].double().view(kv_heads, 1, 1, 1)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return torch.einsum("qhgd,khd->hgqk", q.double().unflatten(1, (k.shape[1], -1)), k)


def _visible(position: Tensor, key: Tensor, options: Options) -> Tensor:
    visible = torch.ones(len(position), len(key), dtype=torch.bool)
    if options.left >= 0:
        visible &= position - key <= options.left
    if options.right >= 0:
        visible &= key - position <= options.right
    if options.attention_chunk:
        visible &= key // options.attention_chunk == position // options.attention_chunk
    return visible
