"""Families whose layers come from transformers' modules. Expected shapes are worked out from the configs."""

import importlib.util

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints.sources import Source
from nvrtc_kernels.models.attention import attention_layers
from nvrtc_kernels.models.layers import Experts, list_layers
from nvrtc_kernels.models.meta_device import knows
from tests.models.test_models import LLAMA, expect, shapes

FP8 = {"quant_method": "fp8"}
LATENT = {"q_lora_rank": 192, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 80}
LATENT |= {"num_key_value_heads": 4, "index_n_heads": 16, "index_head_dim": 96, "first_k_dense_replace": 2}
GEMMA = {"head_dim": 64, "global_head_dim": 96, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True}
GEMMA |= {"hidden_size_per_layer_input": 0}


def model(model_type, quantisation=FP8, **values):
    if not knows(model_type):
        pytest.skip(f"this transformers has no {model_type}")
    return Source(LLAMA | {"model_type": model_type, "quantization_config": quantisation} | values, {})


def test_ranks_share_kv_heads_and_experts_have_the_checkpoints_names():
    layers = {
        f"model.layers.{i}.block_sparse_moe.experts.{e}.w2": {"quant_algo": "NVFP4"} for i in (0, 1) for e in (0, 1)
    }
    layers |= {f"*.experts.*.w{i}": {"quant_algo": "FP8"} for i in (1, 3)} | {"*.self_attn.*": {"quant_algo": "FP8"}}
    source = model("mixtral", {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, num_local_experts=2)
    assert shapes(source, 2) == expect(fp8="512x512 256x512 128x512 512x256")
    assert list(list_layers(source, [2]).experts) == [Experts(2, 512, 768, "fp8", "nvfp4", "swiglu")]


def test_latent_attention_and_its_indexer():
    whole, cut = "352x512 192x512 160x512 1536x192 96x512 16x512", "192x192 288x128 512x160 1536x512 768x512 512x768"
    assert shapes(model("deepseek_v32", **LATENT), 2) == expect(fp8=f"{whole} {cut}")


def test_each_kind_of_layer_has_its_own_heads():
    source = model("gemma4_text", **GEMMA)
    sliding, full, mlp = "384x512 128x512 512x128", "384x512 192x512 96x512 512x192", "1536x512 768x512 512x768"
    assert shapes(source, 2) == expect(fp8=f"{sliding} {full} {mlp}")
    windowed = LLAMA | {"head_dim": 192, "v_head_dim": 128, "swa_num_key_value_heads": 4}
    for config, heads in ((source.config, [(2, 64, 64), (1, 96, 96)]), (windowed, [(1, 192, 128), (2, 192, 128)])):
        assert [(each.kv_heads, each.head_dim, each.value_dim) for _, each in attention_layers(config, 2)] == heads


def test_what_cannot_be_known_or_served_is_said():
    def reasons(source, tp):
        return str(list_layers(source, [tp]).skipped)

    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    assert [each.activation for each in list_layers(model("gemma4_text", **GEMMA | experts), [1]).experts] == ["geglu"]
    assert "the activation relu" in reasons(model("gemma4_text", **GEMMA | experts, hidden_activation="relu"), 1)
    assert reasons(model("mamba"), 1) == "{}" and "how an engine cuts it is unknown" in reasons(model("mamba"), 2)
    with pytest.raises(nk.UnsupportedError, match=r"cannot describe a mixtral model .*situ"):
        list_layers(model("mixtral", hidden_act="situ"), [1])
    with pytest.raises(ValueError, match="num_hidden_layers must be"):
        list_layers(model("mixtral", num_hidden_layers=10**9), [1])


def test_without_transformers_the_refusal_says_so(monkeypatch):
    source = model("mixtral")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(nk.UnsupportedError, match="transformers is not installed"):
        list_layers(source, [1])
