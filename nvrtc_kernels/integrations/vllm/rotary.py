"""One kernel for an attention block's norms of q and k, its rotary, and its write into vLLM's cache."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

from ...errors import UnsupportedError
from ...ops.rowwise.plan import RotaryProblem
from ...ops.rowwise.rotary import FP8, Cache, Rotary, rotary_kernel, rotate
from ...quant.formats import dtype_name
from ..engines.attention_block import has_head_norms, is_usual
from ..engines.engine import wrap

_STORES = "_nvrtc_kernels_stores"  # only a block that we took has it: whether our kernel also writes its cache


def install() -> None:
    if not hasattr(torch.ops.vllm, "nvrtc_kernels_rotary"):
        direct_register_custom_op("nvrtc_kernels_rotary", _op, mutates_args=[], fake_impl=_shapes_only)


def weight_offset_of(module: Any) -> float | None:
    """What an ordinary norm adds to its weight; None for any other module."""
    if type(module) is RMSNorm and module.has_weight and module.variance_size_override is None:
        return 0.0
    return 1.0 if type(module) is GemmaRMSNorm else None


def take(block: Any, config: Any, device: int | None) -> str | None:
    """Says what it took, if this is an attention block."""
    layer: Any = getattr(block, "attn", None)
    rope = getattr(block, "rotary_emb", None)
    if type(layer) is not Attention or rope is None:
        return None
    forwards = ("forward", "forward_native", "forward_cuda")
    if any(getattr(type(rope), name, None) is not getattr(RotaryEmbedding, name) for name in forwards):
        raise UnsupportedError(f"its rotary is a {type(rope).__name__}")
    dim, dtype = layer.head_size, config.model_config.dtype
    RotaryProblem(dim, dtype_name(dtype))
    is_plain = rope.cos_sin_cache.dtype in (dtype, torch.float32) and rope.rotary_dim % 16 == 0
    if not is_plain or not dim == rope.head_size == layer.head_size_v or not _has_plain_norms(block, dim, dtype):
        raise UnsupportedError("its heads, its rotary or its norms have an unusual size or dtype")
    if not is_usual(block, layer.num_heads, layer.num_kv_heads, dim):
        raise UnsupportedError("its forward does more than norms of q and k, rotary and attention")
    if device is not None:
        rotary_kernel(dim, dtype, device, None)
    names = tuple(inspect.signature(block.forward).parameters)  # models have the two in either order
    wrap(f"{type(block).__module__}:{type(block).__qualname__}.forward", "", partial(_forward, names))
    setattr(block, _STORES, stores := _can_store(layer, config))
    return f"rotary for heads of {dim}{' with their norms' * has_head_norms(block)}{', and the cache write' * stores}"


def _has_plain_norms(block: Any, dim: int, dtype: torch.dtype) -> bool:
    if not has_head_norms(block):
        return True
    norms = block.q_norm, getattr(block, "k_norm", None)
    if any(weight_offset_of(norm) is None for norm in norms):
        return False
    kinds = {(type(norm), norm.variance_epsilon, norm.weight.shape, norm.weight.dtype) for norm in norms}  # type: ignore[union-attr]
    return (
        len(kinds) == 1 and block.q_norm.weight.shape == (dim,) and block.q_norm.weight.dtype in (dtype, torch.float32)
    )


def _can_store(layer: Any, config: Any) -> bool:
    """We know the layout of the FlashAttention backend's cache. Its decoder needs no k or v besides."""
    parallel = config.parallel_config
    return (
        f"{type(layer.impl).__module__}.{type(layer.impl).__name__}"
        == "vllm.v1.attention.backends.flash_attn.FlashAttentionImpl"
        and layer.attn_type == "decoder"
        and layer.kv_sharing_target_layer_name is None
        and layer.kv_cache_dtype in ("auto", "fp8", "fp8_e4m3")
        and not layer.attn_backend.forward_includes_kv_cache_update
        and parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
    )


def _forward(names: tuple[str, ...], original: Callable[..., Any], block: Any, *tensors: Any, **named: Any) -> Any:
    given = {names[index]: tensor for index, tensor in enumerate(tensors)} | named
    positions, hidden_states, stores = given["positions"], given["hidden_states"], getattr(block, _STORES, None)
    if stores is None or positions.dim() != 1 or hidden_states.dim() != 2:
        return original(block, **given)
    layer, rope = block.attn, block.rotary_emb
    widths = [count * layer.head_size for count in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)]
    q, k, v = block.qkv_proj(hidden_states)[0].split(widths, -1)
    norms: tuple[Any, ...] = None, None, 0.0, 0.0
    if has_head_norms(block):
        weights = block.q_norm.weight.detach(), block.k_norm.weight.detach()
        norms = *weights, block.q_norm.variance_epsilon, weight_offset_of(block.q_norm)
    name, table = _encode_layer_name(layer.layer_name), rope.cos_sin_cache
    q, k = torch.ops.vllm.nvrtc_kernels_rotary(q, k, v, positions, table, not rope.is_neox_style, *norms, stores, name)
    # Given no k and v, the layer leaves out its own write. Attention needs our q, and so comes after ours.
    return block.o_proj(layer(q, None, None) if stores else layer(q, k, v))[0]


def _op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    weight_offset: float,
    stores: bool,
    layer_name: LayerNameType,
) -> tuple[Tensor, Tensor]:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    rotary, cache = Rotary(layer.head_size, table, interleaved, q_weight, k_weight, eps, weight_offset), None
    if stores and slots is not None and kv_cache.numel():  # vLLM's first, profiling run has no cache
        pages = (kv_cache.view(FP8) if kv_cache.element_size() == 1 else kv_cache).transpose(1, 2)
        scales = layer._k_scale.view(()), layer._v_scale.view(())
        cache = Cache(pages[..., : layer.head_size], pages[..., layer.head_size :], slots[: len(q)], *scales)
    new_q, new_k = rotate(q, k, v, positions.long(), rotary, cache)
    return new_q, new_k[: 0 if stores else None]


def _shapes_only(q: Tensor, k: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(0 if arguments[-2] else k.shape[0], k.shape[1])
