"""One attention call in the form that all three functions share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEFAULT_VER = 4
Window = Sequence[Any] | Tensor | None  # (left, right), each an integer or None


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    qv: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_q: Tensor | None
    seqused_k: Tensor | None
    page_table: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    sinks: Tensor | None
    gather_kv_indices: Tensor | None = None
    gather_kv_valid_length: Tensor | None = None


class Options(NamedTuple):
    softmax_scale: float | None
    left: int  # the window; negative is unbounded
    right: int
    attention_chunk: int
    softcap: float
    num_splits: int
    sm_margin: int
    return_lse: bool
    ver: int
    max_seqlen_q: int | None
    cache_seqlens: int | None  # one length for every sequence


def make_options(
    scale: float | None,
    causal: bool,
    window: Window,
    chunk: int | None,
    softcap: float | None,
    num_splits: int | None,
    sm_margin: int,
    return_lse: bool,
    ver: int | None,
    max_seqlen_q: object = None,
    cache_seqlens: int | None = None,
) -> Options:
    if window is None:
        window = (-1, -1)
    elif isinstance(window, Tensor):
        window = window.tolist()
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"window_size must be a pair (left, right), not {window!r}")
    left, right = window
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        left, right = (side.tolist() if isinstance(side, Tensor) else side for side in window)
    return Options(
        scale,
        -1 if left is None else left,
        0 if causal else -1 if right is None else right,
        chunk or 0,
        softcap or 0.0,
        num_splits or 0,
        sm_margin,
        bool(return_lse),
        DEFAULT_VER if ver is None else ver,
        max_seqlen_q if isinstance(max_seqlen_q, int | torch.SymInt) else None,  # type: ignore[arg-type]
        cache_seqlens,
    )


def result_dtype(q: Tensor, out: Tensor | None) -> torch.dtype:
    """FP8 queries give bf16, as in FA3, unless `out` is fp16."""
    if q.dtype != torch.float8_e4m3fn:
        return q.dtype
    return torch.float16 if out is not None and out.dtype == torch.float16 else torch.bfloat16


def result_shapes(q: Tensor, v: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of out and of the LSE."""
    *batch, tokens, heads, _ = q.shape
    return (*batch, tokens, heads, v.shape[-1]), (*batch, heads, tokens)
