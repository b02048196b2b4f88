"""vLLM's own attention layers and FlashAttention backends, on CPU tensors. It runs once for each release."""

import importlib
import inspect
import sys
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import MagicMock

import preloads
import pytest
import torch
from runs import prewarmed
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_load import configured

from nvrtc_kernels.integrations.vllm.settings import VLLM
from tests.support.attention_oracle import FP8, Case
from tests.support.oracle import poisoned
from tests.support.paths import GOLDEN

MODEL = GOLDEN / "tiny_llama_mixed"


@pytest.fixture(scope="module")
def backends():
    """The modules as they are on a Hopper GPU, where they import vLLM's FlashAttention, with our hooks."""
    with suppress(ImportError):  # the package insists on its CUDA extension, but its Python part loads
        importlib.import_module("vllm.vllm_flash_attn")
    interface = sys.modules["vllm.vllm_flash_attn.flash_attn_interface"]
    sys.modules["vllm.vllm_flash_attn"] = interface
    utilities = importlib.import_module("vllm.v1.attention.backends.fa_utils")
    for name in ("flash_attn_varlen_func", "get_scheduler_metadata", "compile_flash_attn_varlen_func_from_specs"):
        setattr(utilities, name, getattr(interface, name))
    names = "flash_attn", "flash_attn_diffkv", "mla.flashattn_mla", "mla.prefill.flash_attn"
    modules = [importlib.import_module(f"vllm.v1.attention.backends.{name}") for name in names]
    for module in modules:
        module.flash_attn_varlen_func = interface.flash_attn_varlen_func
        module.get_flash_attn_version = lambda **_: 3
        for question in ("sinks", "mla", "kv_cache_dtype"):
            setattr(module, f"flash_attn_supports_{question}", lambda *_, **__: True)
    from nvrtc_kernels.integrations.vllm import attention

    attention.install()
    return SimpleNamespace(**dict(zip(("plain", "diffkv", "latent", "prefill"), modules, strict=True)))


@pytest.fixture
def config(tmp_path_factory):
    preloads.preloaded.clear()
    store = tmp_path_factory.getbasetemp() / "store"
    with configured(store, model=str(MODEL)) as config, set_default_torch_dtype(torch.bfloat16):
        yield config


def case_for(*arguments, **options):
    with set_default_torch_dtype(torch.float32):
        return Case(*arguments, **options)


def paged(case):
    """q, the cache as [pages, tokens, heads, K and V], and the rest of the oracle's arguments."""
    _, (q, k, v), given = case.arguments()
    return q, torch.cat([k, v], -1), given


def metadata_for(backends, q, given):
    starts, lengths, table = given["cu_seqlens_q"], given["cache_seqlens"], given["page_table"]
    return backends.plain.FlashAttentionMetadata(len(q), given["max_seqlen_q"], starts, 99, lengths, table, None)


@pytest.mark.parametrize("kind", ["plain", "window, softcap and sinks", "fp8"])
def test_a_decoder_layer(kind, backends, config):
    options, more = {"causal": True, "softmax_scale": 0.1}, {}
    if "window" in kind:
        options |= {"window_size": (19, 0), "softcap": 5.0}
    sinks = torch.bfloat16 if "sinks" in kind else None
    case = case_for([1, 21, 4], [50, 21, 37], (2, 1), layout=16, options=options, sinks=sinks, fp8=kind == "fp8")
    if sinks:
        more = {"per_layer_sliding_window": 20, "logits_soft_cap": 5.0, "sinks": case.extra["sinks"]}
    config.cache_config.cache_dtype = "fp8" if case.fp8 else "auto"
    backend = backends.plain.FlashAttentionBackend
    layer = Attention(2, 64, 0.1, 1, cache_config=config.cache_config, prefix="attn", attn_backend=backend, **more)
    if case.fp8:
        case.q = [q.to(FP8).to(q.dtype) for q in case.q]
        for name, scale in zip("qkv", (0.5, 1.5, 0.75), strict=True):
            case.extra[f"{name}_descale"] = torch.full((3, 1), scale, dtype=torch.float32)
            getattr(layer, f"_{name}_scale").fill_(scale)
    q, cache, given = paged(case)
    layer.bind_kv_cache(cache.transpose(1, 2).view(torch.uint8) if case.fp8 else cache.transpose(1, 2))
    padded = torch.cat([q, poisoned(3, 2, 64, dtype=q.dtype, device="cpu")]).to(cache.dtype)
    out = poisoned(*padded.shape, dtype=q.dtype, device="cpu")
    layer.impl.forward(layer, padded, None, None, layer.kv_cache, metadata_for(backends, q, given), out)
    case.check(out[:-3])
    assert [each["fp8_q"] for _, each in preloads.preloaded] == [False, True][: 1 + case.fp8]
    _, problem = preloads.preloaded[-1]
    assert (problem["page_size"], problem["fp8_kv"], problem["softcap"]) == (16, case.fp8, bool(sinks))
    if not sinks:
        assert preloads.preloaded[-1] in prewarmed(MODEL, 1, kv_dtypes=["fp8" if case.fp8 else "auto"])[0]


def test_an_encoder_layer(backends, config):
    case = case_for([9, 30], [9, 30], (2, 1), options={"softmax_scale": 0.1})
    layer = Attention(2, 64, 0.1, 1, attn_type="encoder_only", attn_backend=backends.plain.FlashAttentionBackend)
    _, (q, k, v), given = case.arguments()
    metadata = metadata_for(backends, q, given | {"cache_seqlens": None, "page_table": None})
    case.check(layer.impl.forward(layer, q, k, v, None, metadata, torch.full_like(q, torch.nan)))
    assert [problem["page_size"] for _, problem in preloads.preloaded] == [0]


def test_alibi_goes_to_vllm_s_own_function(backends, config):
    layer = Attention(2, 64, 0.1, 1, alibi_slopes=[0.5, 0.25], attn_backend=backends.plain.FlashAttentionBackend)
    q, cache, given = paged(case_for([1], [20], (2, 1), layout=16))
    layer.bind_kv_cache(cache.transpose(1, 2))
    with pytest.raises(AssertionError, match="Alibi is not supported in FA3"):  # its own words
        layer.impl.forward(layer, q, None, None, layer.kv_cache, metadata_for(backends, q, given), torch.empty_like(q))
    assert not preloads.preloaded


def test_only_layers_that_stay_with_vllm_get_its_schedule(backends, config, monkeypatch):
    for name, slopes in (("ours", None), ("theirs", [0.5, 0.25])):
        layer = Attention(2, 64, 0.1, 1, slopes, prefix=name, attn_backend=backends.plain.FlashAttentionBackend)
        layer.bind_kv_cache(torch.zeros(4, 1, 16, 128))
    monkeypatch.setattr(backends.plain, "get_scheduler_metadata", lambda **_: "a schedule", raising=False)
    schedule = backends.plain.FlashAttentionMetadataBuilder._get_scheduler_metadata
    step = dict.fromkeys(inspect.getfullargspec(inspect.unwrap(schedule)).kwonlyargs, True)
    for names, expected in ((["ours"], None), (["ours", "theirs"], "a schedule")):
        builder = MagicMock(vllm_config=config, cache_config=config.cache_config, aot_sliding_window=None)
        builder.layer_names = names
        assert schedule(builder, **step) == expected


def test_another_backend_gets_a_line_and_no_kernels(backends, config):
    Attention(2, 64, 0.1, 1, prefix="other").bind_kv_cache(torch.zeros(4, 1, 16, 128))
    assert not preloads.preloaded and any("its backend, CPU_ATTN, does not" in line for line in VLLM._said)


def test_a_latent_layer(backends, config):
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
    parts = {"attn_backend": backends.latent.FlashAttnMLABackend, "kv_b_proj": ColumnParallelLinear(512, 512)}
    parts["prefill_backend_cls"] = backends.prefill.FlashAttnPrefillBackend
    layer = MLAAttention(2, 0.07, q_lora_rank=None, prefix="mla", **sizes, **parts)

    options = {"causal": True, "softmax_scale": 0.07}
    case = case_for([1, 2], [40, 17], (2, 1), (64, 512), 16, options=options, absorbed=True)
    _, (q, k, v), given = case.arguments()
    layer.bind_kv_cache(torch.cat([v, k], -1).transpose(1, 2))
    lengths = {"block_table": given["page_table"], "seq_lens": given["cache_seqlens"], "dcp_tot_seq_lens": None}
    lengths |= {"query_start_loc": given["cu_seqlens_q"], "max_query_len": 2, "max_seq_len": 40}
    metadata = SimpleNamespace(decode=backends.latent.FlashAttnMLADecodeMetadata(**lengths))
    case.check(layer.impl.forward_mqa((given["qv"], q), layer.kv_cache, metadata, layer)[0])

    case = case_for([20, 9], [20, 9], (2, 2), (192, 128), options=options)
    _, tensors, given = case.arguments()
    prefill = layer.prefill_backend
    prefill._is_vllm_fa = True
    case.check(*prefill._flash_attn_varlen_diff_headdims(*tensors, **given, max_seqlen_k=20, return_softmax_lse=True))
    asked = {(each["head_dim"], each["value_dim"], each["page_size"]) for _, each in preloads.preloaded}
    assert asked == {(64, 512, 16), (192, 128, 0)}
