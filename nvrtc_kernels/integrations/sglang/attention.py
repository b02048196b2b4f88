"""Our attention where SGLang's fa3 and fa4 backends call FlashAttention, and where its others call FlashMLA."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention

from ..engines import flash_mla
from ..engines.attention import FP8, attend, load, sglang_kvcache, sglang_varlen
from ..engines.engine import wrap
from .settings import SGLANG

_BACKEND = "sglang.srt.layers.attention.flashattention_backend:FlashAttentionBackend"
_DENSE_MLA = "sglang.srt.layers.attention.flashmla_backend:FlashMLABackend"
_SPARSE_MLA = "sglang.srt.layers.attention.dsa_backend:DeepseekSparseAttnBackend"
_CALLERS = ("fa3", "fa4", "flashmla", "dsa", "nsa")


def install() -> None:
    wrap(f"{_BACKEND}.flash_attn_varlen_func", "self args ver kwargs", partial(_attend, sglang_varlen))
    wrap(f"{_BACKEND}.flash_attn_with_kvcache", "self args ver kwargs", partial(_attend, sglang_kvcache))
    wrap(f"{_BACKEND}.__init__", "self model_runner ...", _start)
    for backend in (_DENSE_MLA, _SPARSE_MLA):
        wrap(f"{backend}._call_flash_mla_with_kvcache", "self kwargs", partial(_take, flash_mla.decode))
    wrap(f"{_SPARSE_MLA}._call_flash_mla_sparse_fwd", "self kwargs", partial(_take, flash_mla.sparse))
    wrap("sglang.srt.model_executor.model_runner:ModelRunner.init_attention_backends", "self", _report)


def _attend(ours: Callable[..., Any], original: Callable[..., Any], backend: Any, *tensors: Any, **given: Any) -> Any:
    return attend(SGLANG, ours, partial(original, backend), *tensors, **given)


def _take(ours: Callable[..., Any], original: Callable[..., Any], backend: Any, **given: Any) -> Any:
    return flash_mla.take(SGLANG, ours, partial(original, backend), **given)


def _start(original: Callable[..., None], backend: Any, model_runner: Any, *arguments: Any, **options: Any) -> None:
    """SGLang makes its backends after it loads the model, and before it captures graphs."""
    original(backend, model_runner, *arguments, **options)
    page_sizes = {0} if backend.fa_skip_kv_cache else {backend.page_size}
    if backend.topk > 1:  # a speculative tree sees the cache as pages of 1
        page_sizes.add(1)
    for layer in model_runner.model.modules():
        if not isinstance(layer, RadixAttention):
            continue
        heads, kv_heads, head_dim, value_dim = (
            layer.tp_q_head_num,
            layer.tp_k_head_num,
            layer.head_dim,
            layer.v_head_dim,
        )
        if backend.use_mla and value_dim != model_runner.model_config.kv_lora_rank:  # prefill on expanded heads
            load(SGLANG, (heads, kv_heads, head_dim, value_dim), model_runner.dtype)
            continue
        sizes = heads, kv_heads, head_dim - value_dim if backend.use_mla else head_dim, value_dim
        for page_size in page_sizes:
            fp8 = bool(page_size) and backend.kv_cache_dtype == FP8
            options = {"page_size": page_size, "fp8": fp8, "softcap": layer.logit_cap, "absorbed": backend.use_mla}
            load(SGLANG, sizes, model_runner.dtype, **options)


def _report(original: Callable[..., None], runner: Any) -> None:
    original(runner)
    for phase in ("prefill", "decode"):
        if (name := getattr(runner, f"{phase}_attention_backend_str")) not in _CALLERS:
            SGLANG.keeps(f"{phase} attention", f"its backend, {name}, does not call FlashAttention")
