"""The three attention functions, with sgl_kernel's arguments. They only translate; op.py does the work."""

from typing import Any

from torch import Tensor

from ...errors import UnsupportedError
from .append.call import Additions
from .append.op import append_and_attend
from .call import Inputs, Window, make_options
from .op import attend

# Arguments of FlashAttention and SGLang that no kernel here implements. Each is accepted while it is off.
_ABSENT = {"only_qv", "score_mod", "mask_mod", "aux_tensors", "sfq", "sfk", "sfv", "alibi_slopes", "dropout_p"}
_ABSENT |= {"rel_bias", "rel_bias_prep_cache", "rel_bias_presheared", "block_sparse_tensors"}


def _is_off(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and value == 0)


def _chosen(indices: Tensor | None, counts: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return None if indices is None or _is_off(indices) else indices, counts


def _refuse_others(others: dict[str, object]) -> None:
    for name, value in others.items():
        if name not in _ABSENT:
            raise TypeError(f"attention got an unexpected keyword argument {name!r}")
        if not _is_off(value):
            raise UnsupportedError(f"attention does not implement the argument {name}")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    ver: int | None = None,
    out: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    **others: object,
) -> Any:
    """Attention of q [B, Sq, H, D] over k [B, Sk, Hk, D] and v [B, Sk, Hk, Dv]. Forward only.

    Returns out [B, Sq, H, Dv], or (out, lse) with `return_softmax_lse` or its FA3 name, `return_attn_probs`.
    """
    _refuse_others(others)
    chosen = _chosen(gather_kv_indices, gather_kv_valid_length)
    inputs = Inputs(q, k, v, qv, None, None, None, None, None, q_descale, k_descale, v_descale, sinks, *chosen)
    lse = return_softmax_lse or return_attn_probs
    options = make_options(
        softmax_scale, causal, window_size, attention_chunk, softcap, num_splits, sm_margin, lse, ver
    )
    return attend(inputs, options, out)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    ver: int | None = None,
    *,
    out: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    **others: object,
) -> Any:
    """Attention over a ragged batch: q is [total_q, H, D], and k and v are packed alike or paged.

    Lengths are read on the device. `max_seqlen_q` only helps to choose the kernel; `max_seqlen_k` is not needed.
    """
    _refuse_others(others)
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k
    chosen = _chosen(gather_kv_indices, gather_kv_valid_length)
    inputs = Inputs(q, k, v, qv, *lengths, page_table, q_descale, k_descale, v_descale, sinks, *chosen)
    lse = return_softmax_lse or return_attn_probs
    options = make_options(
        softmax_scale, causal, window_size, attention_chunk, softcap, num_splits, sm_margin, lse, ver, max_seqlen_q
    )
    return attend(inputs, options, out)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float | None = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    ver: int | None = None,
    *,
    out: Tensor | None = None,
    max_seqlen_k: int | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    **others: object,
) -> Any:
    """Attention over a cache: [B, S, Hk, D], or [pages, page_size, Hk, D].

    New `k` and `v` are first stored after each sequence's `cache_seqlens` tokens, which the caller then advances.
    With `rotary_cos` and `rotary_sin`, those keys and the queries are rotated.
    """
    _refuse_others(others)
    each, shared = (cache_seqlens, None) if isinstance(cache_seqlens, Tensor) else (None, cache_seqlens)
    descales, chosen = (q_descale, k_descale, v_descale), _chosen(gather_kv_indices, gather_kv_valid_length)
    inputs = Inputs(q, k_cache, v_cache, qv, cu_seqlens_q, None, None, each, page_table, *descales, sinks, *chosen)
    mask = causal, window_size, attention_chunk
    options = make_options(
        softmax_scale, *mask, softcap, num_splits, sm_margin, return_softmax_lse, ver, max_seqlen_q, shared
    )
    if k is v is rotary_cos is rotary_sin is cache_batch_idx is cache_leftpad is None:
        return attend(inputs, options, out)
    given = k, v, rotary_cos, rotary_sin, cu_seqlens_k_new, rotary_seqlens, cache_batch_idx, cache_leftpad
    more = Additions(*[None if _is_off(each) else each for each in given])
    if all(each is None for each in (*more[:4], *more[6:])):
        return attend(inputs, options, out)
    if any(each is not None for each in chosen):
        raise UnsupportedError("gather_kv_indices does not go with appending, rotary, cache_batch_idx or cache_leftpad")
    return append_and_attend(inputs, more, options, rotary_interleaved, out)
