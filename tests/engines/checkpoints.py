"""The checkpoints that the engines load: ModelOpt's exports, and models in its layout with shapes that those lack."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from nvrtc_kernels.integrations.transformers import quantize_model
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


def write(name, folder):
    """A golden export; "rescaled" and its name, for other weights and unequal scales; or one of MODELS."""
    if name in MODELS:
        return _write_model(name, folder)
    if not name.startswith("rescaled "):
        return shutil.copytree(GOLDEN / name, folder)
    with edited(name.removeprefix("rescaled "), folder) as (tensors, _):
        for key, tensor in tensors.items():
            if key.endswith((".weight_scale", ".weight_scale_2")) and tensor.dim() == 0:
                tensor *= 2.5 if "up_proj" in key or "v_proj" in key else 1.5
    return folder


def _write_model(name, folder):
    values, formats = MODELS[name]
    torch.manual_seed(1)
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
