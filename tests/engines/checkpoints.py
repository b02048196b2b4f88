"""The checkpoints that the engines load: ModelOpt's exports, and models in its layout with shapes that those lack."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from nvrtc_kernels.integrations.transformers import quantize_model
from tests.support import dialects
from tests.support.paths import GOLDEN
from tests.support.twins import edited, tiny

SIZES = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": 100, "pad_token_id": 0}
# Every token takes all four experts, so rounding cannot change a choice.
MOE = {"num_experts_per_tok": 4, "moe_intermediate_size": 96}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 64}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
MODELS = {
    # Two ranks can cut its experts, they share its KV head, and its quantised head is padded.
    "qwen3_moe": (
        MOE | {"num_experts": 4, "num_hidden_layers": 2},
        {"*.0.mlp.experts": "nvfp4", "*.1.mlp.experts": "fp8", "self_attn": "nvfp4", "lm_head": "nvfp4"},
    ),
    # Ungated relu² experts with a scaling factor and a shared expert, and no recurrent layer.
    "nemotron_h": (
        MOE
        | {"layers_block_type": ["full_attention", "moe"], "n_routed_experts": 4, "routed_scaling_factor": 2.5}
        | {"moe_shared_expert_intermediate_size": 64, "num_nextn_predict_layers": 0}
        | {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16},
        {"experts": "nvfp4", "shared_experts": "nvfp4"},
    ),
    # A hybrid that two ranks can cut.
    "qwen3_5_text": (
        {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
        | {"linear_num_key_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
        {"mlp": "nvfp4"} | dict.fromkeys(("self_attn", "in_proj_qkv", "in_proj_z", "out_proj"), "fp8"),
    ),
    # Without a GPU, SGLang would apply another scaling factor a second time.
    "deepseek_v3": (
        MOE
        | LATENT
        | {"num_key_value_heads": 4, "head_dim": 16, "num_hidden_layers": 2, "first_k_dense_replace": 1}
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
        | {"rope_parameters": YARN, "max_position_embeddings": 128, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
        | {"scoring_func": "sigmoid"},
        {"*.mlp.*_proj": "nvfp4", "experts": "nvfp4", "o_proj": "nvfp4"},
    ),
}
# Two ranks can cut each of these. The shared expert is made of ordinary layers.
SHARED = {"num_experts": 4, "head_dim": 64, "hidden_size": 256, "shared_expert_intermediate_size": 256}
DIALECTS = {
    "awq": (dialects.awq(64), {"moe_intermediate_size": 128}),
    "gptq": (dialects.gptq(group=32), {"moe_intermediate_size": 128}),
    "gptq by rows": (dialects.gptq(8, -1), {"moe_intermediate_size": 128}),
    "packed": (dialects.compressed(group=64, symmetric=False), {"moe_intermediate_size": 128}),
    "fp8 blocks": (dialects.native_fp8(), {"moe_intermediate_size": 192}),  # a rank's part ends inside a block
    "fp8": (dialects.native_fp8(None), {}),
}
SAVED = "fp8", "fp8_block", "mxfp4", "mxfp8"
MAKERS = sorted(f"dialects/{each.name}" for each in (GOLDEN / "dialects").glob("*_*"))


def write(name, folder):
    """A golden export; "rescaled" and its name, for other weights and unequal scales; one of MODELS or DIALECTS;
    "gpt-oss"; or "saved" and one of SAVED. A twin that write_twin cannot make is left beside it."""
    torch.manual_seed(1)
    if name == "gpt-oss":
        return dialects.write_gpt_oss(
            dialects.tiny_gpt_oss(**SIZES | {"head_dim": 64, "num_key_value_heads": 2}), folder
        )[0]
    if name == "fp8 deepseek_v3":
        sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        sizes |= {"q_lora_rank": 128, "head_dim": 64, "moe_intermediate_size": 256, "initializer_range": 0.05}
        model = tiny("deepseek_v3", **SIZES | MODELS["deepseek_v3"][0] | sizes)
        return dialects.write_checkpoint(model, dialects.native_fp8(), folder, _spare)[0]
    if name in ("wide deepseek_v3", "wide deepseek_v32"):
        return _write_wide_deepseek(name.removeprefix("wide "), folder)
    if name in DIALECTS:
        dialect, sizes = DIALECTS[name]
        return dialects.write_checkpoint(tiny("qwen2_moe", **SIZES | MOE | SHARED | sizes), dialect, folder, _spare)[0]
    if name.startswith("saved "):
        model = tiny("qwen2_moe", **SIZES | MOE | SHARED | {"moe_intermediate_size": 128})
        quantize_model(model, name.removeprefix("saved ")).save_pretrained(folder)
        return folder
    if name in MODELS:
        return _write_model(name, folder)
    if not name.startswith("rescaled "):
        return shutil.copytree(GOLDEN / name, folder)
    with edited(name.removeprefix("rescaled "), folder) as (tensors, _):
        for key, tensor in tensors.items():
            if key.endswith((".weight_scale", ".weight_scale_2")) and tensor.dim() == 0:
                tensor *= 2.5 if "up_proj" in key or "v_proj" in key else 1.5
    return folder


def _write_wide_deepseek(model_type, folder):
    """Unquantised, with the real heads. The prompts are shorter than index_topk, so V3.2 chooses every key."""
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 64, "hidden_size": 256, "q_lora_rank": 128}
    sizes |= {"first_k_dense_replace": 2, "initializer_range": 0.04, "num_nextn_predict_layers": 0}
    sizes |= {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128} if model_type.endswith("32") else {}
    tiny(model_type, **SIZES | MODELS["deepseek_v3"][0] | sizes).save_pretrained(folder)
    return folder


def _spare(_, config):
    """Engines quantise a router unless the config says otherwise."""
    key = "ignore" if "ignore" in config else "modules_to_not_convert"
    routers = [f"model.layers.{index}.mlp.{name}" for index in "01" for name in ("gate", "shared_expert_gate")]
    config[key] = ["lm_head", *routers]


def _write_model(name, folder):
    values, formats = MODELS[name]
    model = tiny(name, **SIZES | values)
    quantize_model(model, formats).save_pretrained(folder)
    # Engines load FP8 experts only with a scale per tensor.
    tensors, config = load_file(folder / "model.safetensors"), folder / "config.json"
    for key in [key for key, tensor in tensors.items() if key.endswith("_scale") and tensor.dtype == torch.float32]:
        tensors[key], tensors[key.replace("weight_scale", "input_scale")] = tensors[key].mean(), torch.tensor(1.0)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    values = json.loads(config.read_text().replace("FP8_PER_CHANNEL_PER_TOKEN", "FP8"))
    config.write_text(json.dumps(values | {"full_attention_interval": 2}))  # SGLang reads this, not layer_types
    return folder
