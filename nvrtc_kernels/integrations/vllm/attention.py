"""Our attention where vLLM's FlashAttention and FlashMLA backends call theirs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engines import flash_mla
from ..engines.attention import attend, load, vllm_varlen
from ..engines.engine import require, wrap
from .settings import VLLM

_BACKENDS = "vllm.v1.attention.backends"
_LAYERS = "vllm.model_executor.layers.attention"
_CALLERS = ("flash_attn", "flash_attn_diffkv", "mla.flashattn_mla", "mla.prefill.flash_attn")
_PARAMETERS = "q k v max_seqlen_q cu_seqlens_q seqused_k q_v softmax_scale causal window_size block_table out s_aux ..."
_PLAIN, _LATENT = f"{_BACKENDS}.flash_attn:FlashAttentionImpl", f"{_BACKENDS}.mla.flashattn_mla:FlashAttnMLAImpl"
_BUILDER = f"{_BACKENDS}.flash_attn:FlashAttentionMetadataBuilder"
_DENSE_MLA, _SPARSE_MLA = f"{_BACKENDS}.mla.flashmla", f"{_BACKENDS}.mla.flashmla_sparse"
_FP8_CACHES = ("fp8", "fp8_e4m3")


def install() -> None:
    for module in _CALLERS:
        wrap(f"{_BACKENDS}.{module}:flash_attn_varlen_func", _PARAMETERS, partial(attend, VLLM, vllm_varlen))
    # Where vLLM was built without FlashMLA, these names are placeholders with no parameters to check.
    for module in (_DENSE_MLA, _SPARSE_MLA):
        wrap(f"{module}:flash_mla_with_kvcache", "", partial(flash_mla.take, VLLM, flash_mla.decode))
    wrap(f"{_SPARSE_MLA}:flash_mla_sparse_fwd", "", partial(flash_mla.take, VLLM, flash_mla.sparse))
    latent = require(_LATENT), require(f"{_DENSE_MLA}:FlashMLAImpl"), require(f"{_SPARSE_MLA}:FlashMLASparseImpl")
    # A page size is known once a layer has its cache, which is before any graph is captured.
    wrap(f"{_LAYERS}:Attention.bind_kv_cache", "self kv_cache", partial(_bind, require(_PLAIN)))
    wrap(f"{_LAYERS}:MLAAttention.bind_kv_cache", "self kv_cache", partial(_bind_latent, latent))
    wrap(f"{_BUILDER}._get_scheduler_metadata", "self ...", _schedule)
    wrap(f"{_PLAIN}.__init__", "self num_heads head_size num_kv_heads attn_type ...", _start_encoder)
    prefill = f"{_BACKENDS}.mla.prefill.flash_attn:FlashAttnPrefillBackend.__init__"
    wrap(prefill, "self num_heads qk_nope_head_dim qk_rope_head_dim v_head_dim ...", _start_latent_prefill)


def _calls_us(layer: Any, kind: type | tuple[type, ...]) -> bool:
    if not isinstance(layer.impl, kind):
        VLLM.keeps(layer.layer_name, f"its backend, {layer.attn_backend.get_name()}, does not call FlashAttention")
    return isinstance(layer.impl, kind)


def _bind(kind: type, original: Callable[..., None], layer: Any, kv_cache: Tensor) -> None:
    original(layer, kv_cache)
    impl = layer.impl
    if _calls_us(layer, kind) and impl.alibi_slopes is None:
        sizes = layer.num_heads, layer.num_kv_heads, layer.head_size, layer.head_size_v
        traits = {"fp8": impl.kv_cache_dtype in _FP8_CACHES, "softcap": impl.logits_soft_cap}
        layer._nvrtc_kernels_attends = load(VLLM, sizes, layer.dtype, page_size=kv_cache.shape[-2], **traits)


def _schedule(original: Callable[..., Tensor | None], builder: Any, **options: Any) -> Tensor | None:
    """Our layers read no schedule, so a step need not make FlashAttention-3's. A call that we leave makes its own."""
    layers = builder.vllm_config.compilation_config.static_forward_context
    are_ours = all(getattr(layers.get(name), "_nvrtc_kernels_attends", False) for name in builder.layer_names)
    return None if are_ours else original(builder, **options)


def _bind_latent(kinds: tuple[type, ...], original: Callable[..., None], layer: Any, kv_cache: Tensor) -> None:
    """The last of the kinds is the sparse one. Of the others, only calls over a 16-bit cache are ours."""
    original(layer, kv_cache)
    if isinstance(layer.impl, kinds[-1]):
        flash_mla.load_sparse(VLLM, layer.num_heads, kv_cache.element_size() == 1)
    elif _calls_us(layer, kinds) and kv_cache.element_size() == 2:
        sizes = layer.num_heads, 1, layer.qk_rope_head_dim, layer.kv_lora_rank
        load(VLLM, sizes, kv_cache.dtype, page_size=kv_cache.shape[-2], absorbed=True)


def _start_encoder(original: Callable[..., None], impl: Any, *arguments: Any, **options: Any) -> None:
    original(impl, *arguments, **options)
    if impl.attn_type in ("encoder", "encoder_only") and impl.alibi_slopes is None:  # these have no cache
        sizes = impl.num_heads, impl.num_kv_heads, impl.head_size, impl.head_size
        load(VLLM, sizes, torch.get_default_dtype(), softcap=impl.logits_soft_cap)


def _start_latent_prefill(original: Callable[..., None], backend: Any, *arguments: Any, **options: Any) -> None:
    original(backend, *arguments, **options)
    head_dim = backend.qk_nope_head_dim + backend.qk_rope_head_dim
    if load(VLLM, (backend.num_heads, backend.num_heads, head_dim, backend.v_head_dim), torch.get_default_dtype()):
        backend.requires_v_padding = False  # only FlashAttention-2 needs V as wide as K
