"""attn_implementation="nvrtc_kernels"."""

from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...ops.attention.api import flash_attn_varlen_func, flash_attn_with_kvcache
from .masks import UNBOUNDED, USE_SDPA, Mask

NAME = "nvrtc_kernels"
INVARIANT = "_nvrtc_kernels_batch_invariant"  # the attribute that set_batch_invariant gives an attention module
# Further terms of the scores and choices of keys, which some models pass.
_ABSENT = ("position_bias", "alibi", "head_mask", "indices", "block_indices")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """Takes [B, heads, tokens, D] and returns [B, tokens, heads, Dv]."""
    if dropout:
        raise UnsupportedError("our attention has no dropout and no backward pass; call model.eval()")
    for name in _ABSENT:
        if rest.get(name) is not None:
            raise UnsupportedError(f"no kernel serves this model's {name}; {USE_SDPA}")
    mask = _implied_mask(module, rest) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        raise UnsupportedError(f"no kernel serves an attention mask of shape {list(mask.shape)}; {USE_SDPA}")
    options: dict[str, Any] = {"softmax_scale": scaling, "causal": mask.causal, "window_size": mask.window}
    options |= {"softcap": softcap, "sinks": s_aux, "num_splits": int(getattr(module, INVARIANT, False))}
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))

    if mask.borders is None and mask.starts is not None:
        return _attend_padded(q, k, v, mask, mask.starts, options), None
    borders = (
        (mask.borders,) * 2 if mask.borders is not None else (rest.get("cu_seq_lens_q"), rest.get("cu_seq_lens_k"))
    )
    if borders[0] is None or borders[1] is None:
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=mask.lengths, **options), None
    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = flash_attn_varlen_func(*packed, borders[0].int(), borders[1].int(), q.shape[1], **options)
    return out.unflatten(0, q.shape[:2]), None


def _implied_mask(module: nn.Module, options: dict[str, Any]) -> Mask:
    """For layers that get none, as in vision towers."""
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    window = options.get("sliding_window")
    return Mask(causal, (window - 1,) * 2 if isinstance(window, int) else UNBOUNDED)


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, mask: Mask, starts: Tensor, options: dict[str, Any]) -> Tensor:
    batch, length, heads, _ = k.shape
    if mask.key_order is not None:
        k, v = _reorder(k, mask.key_order), _reorder(v, mask.key_order)
    if mask.query_order is not None:
        q = _reorder(q, mask.query_order)
    if k.is_contiguous() and v.is_contiguous():
        k, v, step = k.flatten(0, 1), v.flatten(0, 1), length
    else:
        k, v, step = _as_packed(k), _as_packed(v), heads * length
    rows = torch.arange(batch, dtype=torch.int32, device=q.device)
    borders = nn.functional.pad(rows * step + starts, (0, 1), value=len(k))
    out: Tensor = flash_attn_varlen_func(q, k, v, None, borders, seqused_k=mask.lengths, **options)
    return out if mask.query_order is None else _reorder(out, mask.query_order.argsort())


def _reorder(tokens: Tensor, order: Tensor) -> Tensor:
    return tokens.take_along_dim(order[:, :, None, None], 1)


def _as_packed(tokens: Tensor) -> Tensor:
    """A cache lies as [B, heads, length, D]. Seen as one run of tokens, its sequences are heads * length apart."""
    batch, length, heads, width = tokens.shape
    cache = tokens.transpose(1, 2).contiguous()
    return cache.as_strided(((batch - 1) * heads * length + length, heads, width), (width, length * width, 1))
