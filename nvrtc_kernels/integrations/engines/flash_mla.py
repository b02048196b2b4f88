"""The engines' FlashMLA calls on our kernels. Their queries and cache rows hold V's columns, and then rotary's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...models.attention import SPARSE_HEADS
from ...ops.attention.api import flash_attn_with_kvcache
from ...quant.formats import ceil_div
from .attention import FP8, load, refuse_unless_off, situation_of
from .engine import Engine

LATENT, ROTARY = 512, 64
_SCALES_END, _FP8_ROW = 528, 656  # in the FP8 layout's bytes: the latent's codes, four scales, and rotary's bf16


def decode(
    engine: Engine,
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    topk_length: Tensor | None = None,
    kv_format: str | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> Any:
    """flash_mla_with_kvcache. An index counts the tokens of the whole cache."""
    refuse_unless_off(others | {"kv_format": None if kv_format == "V32" else kv_format})
    if indices is None:
        if k_cache.dtype != q.dtype or q.dtype == FP8:
            raise UnsupportedError("it is dense over an FP8 cache, which FlashMLA multiplies natively")
        given = {"page_table": block_table, "cache_seqlens": cache_seqlens, "causal": causal, "out": out}
        return _attend(engine, q, k_cache, head_dim_v, softmax_scale, given)
    if k_cache.stride(0) != k_cache.shape[1] * k_cache.stride(1) or causal:
        raise UnsupportedError("it is causal, or its pages have gaps between them")
    batch, queries = q.shape[:2]
    counts = None if topk_length is None else topk_length.repeat_interleave(queries)
    rows, flat_out = k_cache.flatten(0, 1), None if out is None else out.view(-1, *out.shape[2:])
    found, _, lse = sparse(
        engine, q.flatten(0, 1), rows, indices, softmax_scale, head_dim_v, topk_length=counts, out=flat_out
    )
    return found.unflatten(0, (batch, queries)), lse.unflatten(0, (batch, queries)).mT


def sparse(
    engine: Engine,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float | None,
    d_v: int = LATENT,
    *,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None, Tensor]:
    """flash_mla_sparse_fwd. Its second result, the largest logits, is one that neither engine reads."""
    refuse_unless_off(others)
    given = {"gather_kv_indices": indices.reshape(1, len(q), indices.shape[-1])}
    given |= {name: t[None] for name, t in (("gather_kv_valid_length", topk_length), ("out", out)) if t is not None}
    found, lse = _attend(engine, q[None], kv[None], d_v, sm_scale, given)
    return found[0], None, lse[0].T


def _attend(engine: Engine, q: Tensor, cache: Tensor, latent: int, scale: float | None, given: dict[str, Any]) -> Any:
    heads = q.shape[-2] if "gather_kv_indices" in given else 0
    if reason := (situation := situation_of(engine)).reason_to_leave_attention(sparse_heads=heads):
        raise UnsupportedError(reason)
    if (latent, q.shape[-1]) != (LATENT, LATENT + ROTARY):
        raise UnsupportedError(f"its heads have {q.shape[-1]}/{latent} columns")
    k, v = cache[..., LATENT:], cache[..., :LATENT]
    if cache.element_size() == 1:
        if cache.shape[-1] != _FP8_ROW:
            raise UnsupportedError(f"its cache has rows of {cache.shape[-1]} bytes")
        k, v = cache[..., _SCALES_END:].view(torch.bfloat16), v.view(FP8)
        given["v_descale"] = cache[..., LATENT:_SCALES_END].view(torch.float32)
    given |= {"softmax_scale": scale, "num_splits": int(situation.is_deterministic), "return_softmax_lse": True}
    return flash_attn_with_kvcache(q[..., LATENT:], k, v, qv=q[..., :LATENT], **given)


def take(engine: Engine, ours: Callable[..., Any], theirs: Callable[..., Any], *tensors: Any, **given: Any) -> Any:
    """Our checks come before any write, so a call that they refuse can still go to the engine."""
    try:
        return ours(engine, *tensors, **given)
    except (UnsupportedError, TypeError, ValueError) as error:
        engine.keeps("a FlashMLA call", error)
    return theirs(*tensors, **given)


def load_sparse(engine: Engine, heads: int, fp8: bool) -> None:
    """An FP8 cache is widened for some prefills, so it needs both kinds of kernel."""
    sizes = ceil_div(heads, SPARSE_HEADS) * SPARSE_HEADS, 1, ROTARY, LATENT
    for scaled in dict.fromkeys([False, fp8]):
        load(engine, sizes, torch.bfloat16, fp8=scaled, absorbed=True, sparse=True)
