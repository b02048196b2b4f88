"""One kernel for an attention block's norms of q and k, its rotary, and its write into vLLM's cache."""

import inspect
from types import MethodType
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
from ..engines.attention_block import has_head_norms, is_from_transformers, is_usual

# A call from transformers with any other argument that is more than a flag keeps the block's own forward.
_KNOWN = ("hidden_states", "position_embeddings", "attention_mask", "position_ids")


def install() -> None:
    if not hasattr(torch.ops.vllm, "nvrtc_kernels_rotary"):
        direct_register_custom_op("nvrtc_kernels_rotary", _op, mutates_args=[], fake_impl=_shapes_only)


def weight_offset_of(module: Any) -> float | None:
    """What an ordinary norm adds to its weight; None for any other module."""
    kind = type(module)
    if kind.__name__.startswith("TPAware"):  # vLLM gives these to models from transformers
        kind = kind.__bases__[-1]
    if kind is RMSNorm and module.has_weight and module.variance_size_override is None:
        return 0.0
    return 1.0 if kind is GemmaRMSNorm else None


def take(block: Any, config: Any, device: int | None) -> str | None:
    """Says what it took, if this is an attention block."""
    layer: Any = getattr(block, "attn", None)
    if type(layer) is not Attention or not (hasattr(block, "rotary_emb") or is_from_transformers(block)):
        return None
    dim, dtype, is_foreign = layer.head_size, config.model_config.dtype, is_from_transformers(block)
    RotaryProblem(dim, dtype_name(dtype))
    if not is_foreign:
        _check_rotary(block.rotary_emb, dim, dtype)
    if dim != layer.head_size_v or not _has_plain_norms(block, dim, dtype):
        raise UnsupportedError("its heads or their norms have an unusual size or dtype")
    if not is_usual(block, layer.num_heads, layer.num_kv_heads, dim):
        raise UnsupportedError("its forward does more than norms of q and k, rotary and attention")
    if device is not None:
        rotary_kernel(dim, dtype, device, None)
    stores = block._nvrtc_kernels_stores = _can_store(layer, config)
    block._nvrtc_kernels_parameters = tuple(inspect.signature(block.forward).parameters)
    block._nvrtc_kernels_forward = block.forward
    block.forward = MethodType(_forward_of_transformers if is_foreign else _forward, block)
    return f"rotary for heads of {dim}{' with their norms' * has_head_norms(block)}{', and the cache write' * stores}"


def _check_rotary(rope: Any, dim: int, dtype: torch.dtype) -> None:
    forwards = ("forward", "forward_native", "forward_cuda")
    if any(getattr(type(rope), name, None) is not getattr(RotaryEmbedding, name) for name in forwards):
        raise UnsupportedError(f"its rotary is a {type(rope).__name__}")
    if rope.cos_sin_cache.dtype not in (dtype, torch.float32) or rope.rotary_dim % 16 or rope.head_size != dim:
        raise UnsupportedError("its rotary has an unusual size or dtype")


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


def _named(block: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    return {block._nvrtc_kernels_parameters[index]: value for index, value in enumerate(arguments)} | named


def _forward(block: Any, *arguments: Any, **named: Any) -> Any:
    given, rope = _named(block, arguments, named), block.rotary_emb
    positions, x = given["positions"], given["hidden_states"]
    if positions.dim() != 1 or x.dim() != 2:
        return block._nvrtc_kernels_forward(**given)
    attended = _attend(block, block.qkv_proj(x)[0], positions, rope.cos_sin_cache, None, not rope.is_neox_style)
    return block.o_proj(attended)[0]


def _forward_of_transformers(block: Any, *arguments: Any, **named: Any) -> Any:
    given = _named(block, arguments, named)
    x, (cos, sin) = given["hidden_states"], given["position_embeddings"]
    is_usual_call = cos.dim() == x.dim() == 3 and cos.shape[-1] == block.attn.head_size and cos.dtype == x.dtype
    others = [value for name, value in given.items() if name not in _KNOWN]
    if not is_usual_call or x.shape[0] != 1 or any(not isinstance(each, bool | None) for each in others):
        return block._nvrtc_kernels_forward(**given)
    return block.o_proj(_attend(block, block.qkv_proj(x)[0], None, cos[0], sin[0], False)[None]), None


def _attend(
    block: Any, qkv: Tensor, positions: Tensor | None, table: Tensor, sines: Tensor | None, interleaved: bool
) -> Any:
    layer, stores = block.attn, block._nvrtc_kernels_stores
    q, k, v = qkv.split([n * layer.head_size for n in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)], -1)
    norms: tuple[Any, ...] = None, None, 0.0, 0.0
    if has_head_norms(block):
        weights = block.q_norm.weight.detach(), block.k_norm.weight.detach()
        norms = *weights, block.q_norm.variance_epsilon, weight_offset_of(block.q_norm)
    name = _encode_layer_name(layer.layer_name)
    q, k = torch.ops.vllm.nvrtc_kernels_rotary(q, k, v, positions, table, sines, interleaved, *norms, stores, name)
    # Given no k and v, the layer leaves out its own write. Attention needs our q, and so comes after ours.
    return layer(q, None, None) if stores else layer(q, k, v)


def _op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None,
    table: Tensor,
    sines: Tensor | None,
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    weight_offset: float,
    stores: bool,
    layer_name: LayerNameType,
) -> tuple[Tensor, Tensor]:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    rotary, cache = Rotary(layer.head_size, table, interleaved, q_weight, k_weight, eps, weight_offset, sines), None
    if stores and slots is not None and kv_cache.numel():  # vLLM's first, profiling run has no cache
        pages = (kv_cache.view(FP8) if kv_cache.element_size() == 1 else kv_cache).transpose(1, 2)
        scales = layer._k_scale.view(()), layer._v_scale.view(())
        cache = Cache(pages[..., : layer.head_size], pages[..., layer.head_size :], slots[: len(q)], *scales)
    new_q, new_k = rotate(q, k, v, None if positions is None else positions.long(), rotary, cache)
    return new_q, new_k[: 0 if stores else None]


def _shapes_only(q: Tensor, k: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(0 if arguments[-2] else k.shape[0], k.shape[1])
