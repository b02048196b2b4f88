"""Well-known models by name: the dimensions that shape their layers, and which of those are quantised."""

from typing import Any


def _mixed(**patterns: str) -> dict[str, Any]:
    layers = {pattern: {"quant_algo": algo} for algo, spaced in patterns.items() for pattern in spaced.split()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _decoder(
    model_type: str, hidden: int, layers: int, heads: int, kv_heads: int, vocab: int, **rest: Any
) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocab}
    return {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **sizes, **rest}


_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}

# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "qwen3.8-27b": _decoder(
        "qwen3_5", 5120, 64, 24, 4, 248320, head_dim=256, intermediate_size=17408, full_attention_interval=4,
        linear_num_key_heads=16, linear_num_value_heads=48, linear_key_head_dim=128, linear_value_head_dim=128,
        quantization_config=_mixed(
            NVFP4="*.mlp.* lm_head", FP8="*.self_attn.* *.in_proj_qkv *.in_proj_z *.linear_attn.out_proj"
        ),
    ),
    # The checkpoint's precision varies by layer. One layer of each kind has every shape that occurs.
    "nemotron-3-super": _decoder(
        "nemotron_h", 4096, 4, 32, 2, 131072, head_dim=128, hybrid_override_pattern="ME*E",
        mamba_num_heads=128, mamba_head_dim=64, n_groups=8, ssm_state_size=128, n_routed_experts=512,
        moe_intermediate_size=2688, moe_latent_size=1024, moe_shared_expert_intermediate_size=5376,
        quantization_config=_mixed(
            NVFP4="*.experts.* *.1.mixer.shared_experts.down_proj",
            FP8="*.in_proj *.out_proj *.shared_experts.* *.fc1_latent_proj",
        ) | {"kv_cache_quant_algo": "FP8"},
    ),
    "deepseek-v3": _decoder(
        "deepseek_v3", 7168, 61, 128, 128, 129280, intermediate_size=18432, first_k_dense_replace=3,
        q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
        n_routed_experts=256, n_shared_experts=1, moe_intermediate_size=2048, quantization_config=_BLOCK_FP8,
    ),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe", 2048, 48, 32, 4, 151936, head_dim=128, num_experts=128, moe_intermediate_size=768,
        quantization_config=_BLOCK_FP8,
    ),
    "llama-3.1-8b": _decoder("llama", 4096, 32, 32, 8, 128256, intermediate_size=14336, quantization_config=_NVFP4),
    "llama-3.1-70b": _decoder("llama", 8192, 80, 64, 8, 128256, intermediate_size=28672, quantization_config=_NVFP4),
}
# fmt: on
