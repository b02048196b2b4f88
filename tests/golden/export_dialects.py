"""Makes dialects/: a dense and a MoE model in each dialect, and their logits. Uses nothing of nvrtc_kernels.

Each layer is quantised, packed and dequantised by the code of the dialect's maker.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from auto_round.data_type.int import quant_tensor_sym
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

HERE = Path(__file__).parent
SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 64, "initializer_range": 0.08, "head_dim": 128}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
MODELS = {
    "dense": {"model_type": "qwen2"},
    "moe": {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
GROUP = 64
UNCONVERTED = ["lm_head", "model.layers.0.mlp.gate"]
W4A16 = ct.preset_name_to_scheme("W4A16", ["Linear"])
FP8 = SimpleNamespace(quantization_config=FineGrainedFP8Config())


def linear(weight):
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = weight
    return layer


def awq(weight):
    settings = SimpleNamespace(group_size=GROUP, w_bit=4, zero_point=True)
    rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight.half())
    packed = WQLinear_GEMM.from_linear(linear(rounded), 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T)
    return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T


def gptq(weight):
    rounded, scales, zero = quant_tensor_sym(weight.float(), bits=4, group_size=GROUP)
    packed = QuantLinear(4, GROUP, weight.shape[1], len(weight), False)
    packed.device = "cpu"
    packed.pack(linear(rounded), scales.reshape(len(weight), -1), zero, None, "cpu")
    return packed.state_dict() | {"g_idx": torch.arange(weight.shape[1]).int() // GROUP}, rounded


def compressed(weight):
    groups = weight.unflatten(1, (-1, W4A16.weights.group_size))
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), W4A16.weights)
    packed = PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, W4A16)
    exact = PackedQuantizationCompressor.decompress(packed | {"weight_scale": scales.float()}, W4A16)["weight"]
    return packed, exact


def fp8(weight):
    codes, scales = Fp8Quantize(FP8).convert({"layer.weight": weight}).values()
    exact = Fp8Dequantize(FP8)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, exact


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
COMPRESSED = ct.QuantizationConfig(
    config_groups={"group_0": W4A16}, ignore=["lm_head", "re:.*gate$"], format="pack-quantized"
)
COMPRESSED.quantization_status = ct.QuantizationStatus.COMPRESSED
DIALECTS = {
    "awq": (awq, AwqConfig(q_group_size=GROUP).to_transformers_dict()),
    "gptq": (gptq, GPTQ),
    "compressed": (compressed, COMPRESSED.model_dump(mode="json")),
    "fp8": (
        fp8,
        FP8.quantization_config.to_dict() | {"modules_to_not_convert": UNCONVERTED},
    ),
}


@torch.no_grad()
def export(values, quantise, settings, folder, ids):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES, **values), dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as twin:
        model.save_pretrained(twin)
        dense = {key: tensor.clone() for key, tensor in load_file(Path(twin, "model.safetensors")).items()}
        tensors, config = dict(dense), json.loads(Path(twin, "config.json").read_text())
        for key in [key for key in dense if key.endswith("_proj.weight")]:
            parts, exact = quantise(tensors.pop(key))
            tensors |= {key.removesuffix("weight") + leaf: part.contiguous() for leaf, part in parts.items()}
            dense[key] = exact.float().contiguous()
        save_file(dense, Path(twin, "model.safetensors"), {"format": "pt"})
        logits = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)(ids).logits
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=1) + "\n")
    return logits


if __name__ == "__main__":
    ids = load_file(HERE / "logits.safetensors")["input_ids"]
    logits = {
        f"{dialect}_{kind}": export(values, *DIALECTS[dialect], HERE / "dialects" / f"{dialect}_{kind}", ids)
        for dialect in DIALECTS
        for kind, values in MODELS.items()
    }
    save_file(logits, HERE / "dialects" / "logits.safetensors")
