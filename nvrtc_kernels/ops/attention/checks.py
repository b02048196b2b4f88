"""Checks an attention call and says what it asks for. Reads no tensor's values."""

import math
import numbers
from dataclasses import dataclass

import torch
from torch import Tensor

from ...quant.formats import dtype_name
from ..arguments import check_tensor, require_distinct_elements, require_tensor
from .call import Inputs, Options, result_dtype, result_shapes
from .problem import MAX_LENGTH, SCALE_COLUMNS, AttentionProblem

FP8 = torch.float8_e4m3fn
_INT, _FLOAT = (torch.int32,), (torch.float32,)
_TALLEST_SPARSE_TILE = 64


@dataclass(frozen=True)
class Sizes:
    batch: int
    queries: int  # of the whole batch
    most_queries: int  # that one sequence can have
    most_keys: int
    scale: float
    top_k: int = 0


def describe(inputs: Inputs, options: Options, out: Tensor | None) -> tuple[AttentionProblem, Sizes]:
    _check_options(options)
    check_ranks(inputs)
    q, k, v, qv, cu_q, cu_k, used_q, used_k, table, *_, sinks, chosen, counts = inputs
    if q.dtype not in (torch.bfloat16, torch.float16, FP8):
        raise TypeError(f"q must have dtype bfloat16, float16 or float8_e4m3fn, not {q.dtype}")
    device, dtype, (heads, head_dim), kv_heads = q.device, result_dtype(q, out), q.shape[-2:], k.shape[-2]
    check_tensor("k", k, (*k.shape[:-1], head_dim), (q.dtype, FP8), device)
    scaled_v = has_scaled_v(inputs)
    check_tensor("v", v, (*k.shape[:-1], v.shape[-1]), (FP8 if scaled_v else k.dtype,), device)
    if scaled_v and inputs.v_descale is not None:
        check_tensor("v_descale", inputs.v_descale, (*v.shape[:-1], v.shape[-1] // SCALE_COLUMNS), _FLOAT, device)
    if chosen is not None:
        check_tensor("gather_kv_indices", chosen, (*q.shape[:-2], *(chosen.shape[-1:] or [1])), _INT, device)
    if counts is not None:
        if chosen is None:
            raise ValueError("gather_kv_valid_length needs gather_kv_indices")
        check_tensor("gather_kv_valid_length", counts, q.shape[:-2], _INT, device)
    out_shape, _ = result_shapes(q, v)
    if qv is not None:
        check_tensor("qv", qv, out_shape, (q.dtype,), device)
    if out is not None:
        check_tensor("out", out, out_shape, (dtype,), device)
        require_distinct_elements("out", out)
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), (torch.bfloat16, torch.float16, torch.float32), device)

    batch = q.shape[0] if cu_q is None else max(cu_q.numel() - 1, 0)
    for name, starts in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k)):
        if starts is not None:
            check_tensor(name, starts, (batch + 1,), _INT, device)
    for name, lengths in (("seqused_q", used_q), ("seqused_k (or cache_seqlens)", used_k)):
        if lengths is not None:
            check_tensor(name, lengths, (batch,), _INT, device)
    for name in ("q_descale", "k_descale", "v_descale")[: 3 - scaled_v]:
        if (descale := getattr(inputs, name)) is not None:
            check_tensor(name, descale, descale.shape if is_uniform(descale) else (batch, kv_heads), _FLOAT, device)

    if table is not None:
        check_tensor("page_table", table, (batch, table.shape[1]), _INT, device)
        if not k.shape[1]:
            raise ValueError(f"k has shape {list(k.shape)}, but a page must hold at least one token")
    elif cu_k is None and k.shape[0] != batch:
        raise ValueError(f"k has a batch of {k.shape[0]}, but q has {batch} sequences")
    page_size = 0 if table is None else k.shape[1]
    most_keys = k.shape[-3] if table is None else table.shape[1] * page_size * (k.shape[0] > 0)
    if options.cache_seqlens is not None:
        if options.cache_seqlens > most_keys:
            raise ValueError(f"cache_seqlens is {options.cache_seqlens}, but the cache holds {most_keys} tokens")
        most_keys = options.cache_seqlens

    flags = k.dtype == FP8, page_size, bool(options.softcap), qv is not None
    # The absorbed form's FP8 queries are converted first.
    traits = int(options.ver), q.dtype == FP8 and qv is None, chosen is not None, scaled_v
    problem = AttentionProblem(heads, kv_heads, head_dim, v.shape[-1], dtype_name(dtype), *flags, *traits)
    queries, top_k = math.prod(q.shape[:-2]), 0 if chosen is None else chosen.shape[-1]
    rows = queries * kv_heads * problem.token_rows(_TALLEST_SPARSE_TILE)
    for what, size in (("keys in a sequence", max(most_keys, top_k)), ("query tokens times heads", rows)):
        if size > MAX_LENGTH:
            raise ValueError(f"the call has room for {size} {what}; the limit is {MAX_LENGTH}")
    scale = options.softmax_scale
    if scale is None:
        scale = (head_dim + (qv is not None) * problem.value_dim) ** -0.5
    return problem, Sizes(batch, queries, q.shape[-3], int(most_keys), float(scale), top_k)


def has_scaled_v(inputs: Inputs) -> bool:
    """Whether v_descale has scales for each key, as DeepSeek V3.2's FP8 cache has, which keeps k in 16 bits."""
    return inputs.v.dtype == FP8 and inputs.k.dtype != FP8 and inputs.v_descale is not None


def is_uniform(descale: Tensor) -> bool:
    """One value, however it is expanded. Engines expand theirs to a batch that is not always the call's."""
    return descale.numel() > 0 and all(size == 1 or not descale.stride(i) for i, size in enumerate(descale.shape))


def check_ranks(inputs: Inputs) -> None:
    for index, (name, tensor) in enumerate(zip(Inputs._fields, inputs, strict=True)):
        if index < 3 or tensor is not None:
            require_tensor(name, tensor)
    q_layout = "batch, tokens" if inputs.cu_seqlens_q is None else "all tokens"
    k_layout = "batch, tokens" if inputs.cu_seqlens_k is None else "all tokens"
    if inputs.page_table is not None:
        k_layout = "pages, page_size"
        if inputs.page_table.dim() != 2:
            raise ValueError(f"page_table must have shape [batch, pages], not {list(inputs.page_table.shape)}")
    for name, tensor, layout in zip("qkv", inputs[:3], (q_layout, k_layout, k_layout), strict=True):
        if tensor.dim() != layout.count(",") + 3:
            raise ValueError(f"{name} must have shape [{layout}, heads, head_dim] here, not {list(tensor.shape)}")


def _check_options(options: Options) -> None:
    for name in ("left", "right", "attention_chunk", "num_splits", "sm_margin", "ver", "cache_seqlens"):
        value, is_window = getattr(options, name), name in ("left", "right")
        if value is None and name == "cache_seqlens":
            continue
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{'each side of window_size' if is_window else name} must be an integer, not {value!r}")
        if value < 0 and not is_window:
            raise ValueError(f"{name} must not be negative, but is {value}")
    for name, number in (("softmax_scale", options.softmax_scale), ("softcap", options.softcap)):
        if number is not None and not isinstance(number, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(number).__name__}")
        if number is not None and not abs(number) < 1e30:
            raise ValueError(f"{name} must be finite and below 1e30, not {number}")
    if options.softcap < 0:
        raise ValueError(f"softcap must not be negative, but is {options.softcap}")
