"""Makes checkpoints with ModelOpt and compressed-tensors, and their dequantised twins. Uses nothing of nvrtc_kernels.

python export.py                    # the tiny models below, and logits.safetensors for every tiny_* folder
python export.py MODEL RECIPE OUT   # a pretrained model as OUT/quantized, with its twin as OUT/twin
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor, NVFP4PackedCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
_, _NVFP4, _, *_LEFT_ALONE = mtq.NVFP4_DEFAULT_CFG["quant_cfg"]
NVFP4, FP8 = _NVFP4["cfg"], mtq.FP8_DEFAULT_CFG["quant_cfg"][1]["cfg"]
RECIPES = {
    "mixed": {"*mlp*": NVFP4, "*attn*": FP8, "*attention*": FP8},
    "nvfp4": {"*layers*": NVFP4},
}
# Weights this large make every layer count in the logits.
SIZES = {"hidden_size": 128, "vocab_size": 64, "initializer_range": 0.08, "tie_word_embeddings": False}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
# fmt: off
TINY = {
    "tiny_qwen3_moe_mixed": (
        dict(model_type="qwen3_moe", num_hidden_layers=2, num_experts=4, num_experts_per_tok=2,
             moe_intermediate_size=48, norm_topk_prob=True),
        {"*self_attn*": FP8, "*layers.0.mlp.experts*": NVFP4, "*layers.1.mlp.experts*": FP8},
    ),
    "tiny_nemotron_h_mixed": (
        dict(model_type="nemotron_h", hybrid_override_pattern="ME*", mamba_num_heads=4, mamba_head_dim=32, n_groups=2,
             ssm_state_size=16, chunk_size=8, n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=80,
             moe_latent_size=64, moe_shared_expert_intermediate_size=96, routed_scaling_factor=5.0,
             rescale_prenorm_residual=False),
        {"*in_proj*": FP8, "*out_proj*": FP8, "*mixer.experts*": NVFP4, "*shared_experts.up_proj*": FP8,
         "*shared_experts.down_proj*": NVFP4, "*fc1_latent_proj*": FP8},
    ),
    "tiny_qwen3_5_mixed": (
        dict(model_type="qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"],
             intermediate_size=128, linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=32,
             linear_value_head_dim=32),
        {"*self_attn*": FP8, "*linear_attn*": FP8, "*mlp*": NVFP4, "*lm_head*": NVFP4},
    ),
}
# fmt: on


def tiny_model(**values):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES, **values), dtype=torch.bfloat16).eval()


def export_modelopt(model, recipe, ids, folder, kv_cache=False):
    rules = [{"quantizer_name": "*", "enable": False}]
    for layers, cfg in recipe.items():
        rules += [{"quantizer_name": f"{layers}{kind}_quantizer*", "cfg": cfg} for kind in ("weight", "input")]
    rules += [rule for rule in _LEFT_ALONE if rule["quantizer_name"] not in recipe]
    rules += mtq.FP8_KV_CFG["quant_cfg"] if kv_cache else []
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=folder)


@torch.no_grad()
def export_compressed_tensors(model, folder):
    """NVFP4 MLPs and per-channel FP8 attention."""
    groups = {"NVFP4A16": "re:.*mlp.*proj", "FP8_DYNAMIC": "re:.*self_attn.*proj"}
    schemes = {f"group_{i}": ct.preset_name_to_scheme(name, [groups[name]]) for i, name in enumerate(groups)}
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            blocks = layer.weight.unflatten(1, (-1, scheme.weights.group_size or layer.in_features))
            factor = generate_gparam(blocks.min(), blocks.max()) if scheme.weights.num_bits == 4 else None
            layer.weight_scale.copy_(calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights, factor)[0])
            if factor is not None:
                layer.weight_global_scale.copy_(factor)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def dequantize(weight=None, weight_scale=None, weight_scale_2=None, **rest):
    """By the exporter's own code."""
    if weight is None:
        scheme = ct.preset_name_to_scheme("NVFP4A16", ["Linear"])
        return NVFP4PackedCompressor.decompress({"weight_scale": weight_scale, **rest}, scheme)["weight"].float()
    four_bits = weight.dtype == torch.uint8
    shape = torch.Size([len(weight), weight.shape[1] * (1 + four_bits)])
    if weight_scale_2 is not None:
        kind, options = qtensor.NVFP4QTensor, {"double_scale": weight_scale_2, "block_sizes": {-1: 16}}
    elif weight_scale.dtype == torch.uint8:
        kind, options = qtensor.MXFP4QTensor if four_bits else qtensor.MXFP8QTensor, {"block_sizes": {-1: 32}}
    elif weight_scale.dim() == 4:
        kind, options, weight_scale = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, weight_scale[:, 0, :, 0]
    else:
        kind, options, weight_scale = qtensor.FP8QTensor, {}, weight_scale.reshape(-1, 1)
    return kind(shape, torch.float32, weight).dequantize(torch.float32, scale=weight_scale, **options)


def write_twin(folder, twin):
    tensors = load_file(folder / "model.safetensors")
    for layer in [key.removesuffix("weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        keys = [key for key in tensors if key.startswith(layer) and key != f"{layer}bias"]
        tensors[f"{layer}weight"] = dequantize(**{key.removeprefix(layer): tensors.pop(key) for key in keys})
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    config.save_pretrained(twin)
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})


def make_tiny():
    ids = torch.randint(64, (2, 18), generator=torch.Generator().manual_seed(1))
    for name, (values, recipe) in TINY.items():
        export_modelopt(tiny_model(**values), recipe, ids, HERE / name, kv_cache="qwen3_moe" in name)
    llama = tiny_model(model_type="llama", num_hidden_layers=1, intermediate_size=256)
    export_compressed_tensors(llama, HERE / "tiny_ct_llama_mixed")
    logits = {"input_ids": ids}
    for folder in sorted(HERE.glob("tiny_*")):
        with tempfile.TemporaryDirectory() as twin, torch.no_grad():
            write_twin(folder, Path(twin))
            logits[folder.name] = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)(ids).logits
    save_file(logits, HERE / "logits.safetensors")


def make_pretrained(name, recipe, out):
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(topics["types"], return_tensors="pt").input_ids[:, :256]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    export_modelopt(model, RECIPES[recipe], ids, Path(out, "quantized"))
    tokenizer.save_pretrained(Path(out, "quantized"))
    write_twin(Path(out, "quantized"), Path(out, "twin"))


if __name__ == "__main__":
    make_pretrained(*sys.argv[1:]) if sys.argv[1:] else make_tiny()
