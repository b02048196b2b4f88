"""Experts as current models have them: other activations, biases, and stacked, interleaved or transposed storage."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints.sources import find_source
from nvrtc_kernels.integrations import transformers as integration
from nvrtc_kernels.integrations.transformers.experts import QuantExperts
from nvrtc_kernels.models.layers import list_layers
from tests.integrations.test_loading import IDS, same_logits
from tests.support.dialects import native_fp8, tiny_gpt_oss, write_checkpoint, write_gpt_oss
from tests.support.oracle import random_weight
from tests.support.twins import assert_same_to_rounding, error_of, logits_of, tiny

pytestmark = pytest.mark.filterwarnings("error:no kernel serves", "ignore:.*16-bit activations")
ROUTED = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
LLAMA4 = {"num_local_experts": 3, "num_experts_per_tok": 1, "intermediate_size_mlp": 64, "intermediate_size": 64}
MODELS = {
    "gpt-oss": tiny_gpt_oss,
    "Llama 4": lambda: tiny("llama4_text", **LLAMA4),
    "GELU": lambda: tiny("qwen3_moe", hidden_act="gelu_pytorch_tanh", **ROUTED),
}


def experts_of(model):
    (module,) = [each for name, each in model.named_modules() if name.endswith(".experts")]
    assert isinstance(module, QuantExperts)
    return module


def test_gpt_oss_loads_and_is_saved_with_its_values(device, tmp_path):
    folder, twin = write_gpt_oss(tiny_gpt_oss(), tmp_path)
    model, report = integration.load(folder, device_map=device, output_loading_info=True)
    assert not any(report.values()) and (experts_of(model).activation, experts_of(model).limit) == ("swiglu_oai", 7)
    assert_same_to_rounding(model, twin, IDS)
    listing = list_layers(find_source(folder), [1])
    assert not listing.skipped and [(each.activation, each.has_bias) for each in listing.experts] == [("swiglu_oai", 1)]
    model.save_pretrained(tmp_path / "saved")
    assert same_logits(integration.load(tmp_path / "saved", device_map=device), model)
    other = integration.load(write_gpt_oss(tiny_gpt_oss(), tmp_path / "other")[0], device_map=device)
    other.load_state_dict(model.state_dict())
    assert same_logits(other, model)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("name", ["gpt-oss", "Llama 4"])
def test_modelopt_s_transposed_stacks(name, format, device, tmp_path):
    """Llama 4's gate_up_proj is square here, and only down_proj tells which way it lies."""
    twin, folder = tmp_path / "twin", tmp_path / "model"
    (model := MODELS[name]()).save_pretrained(twin)
    dense = load_file(twin / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in dense.items()}
    for key in [key for key, tensor in dense.items() if tensor.dim() == 3]:
        experts, k, n = dense[key].shape
        weights = [random_weight(n, k, format) for _ in range(experts)]
        factor = "weight_scale" if format == "fp8" else "global_scale"
        scale = getattr(weights[0], factor).flatten()[0] * 0.05 / weights[0].exact().std().float()
        tensors[key] = torch.stack([each.weight.T for each in weights])
        tensors[f"{key}_weight_scale{'_2' * (format == 'nvfp4')}"] = scale
        for each in weights:
            setattr(each, factor, scale)
        if format == "nvfp4":
            tensors[f"{key}_weight_scale"] = torch.stack([each.weight_scale.T for each in weights])
        tensors[f"{key}_input_scale"] = torch.tensor(1.0)
        dense[key] = torch.stack([each.exact().T for each in weights]).float()
    save_file({key: tensor.clone() for key, tensor in dense.items()}, twin / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "modelopt", "quant_algo": format.upper(), "ignore": ["lm_head", "*attn*", "*shared*"]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = integration.load(folder, device_map=device)
    assert experts_of(model).w_up.format == format
    assert_same_to_rounding(model, twin, IDS)
    listing = list_layers(find_source(folder), [1])
    assert not listing.skipped and [each.width for each in listing.experts] == [experts_of(model).w_down.shape[2]]


def test_a_gate_that_ends_inside_a_block_is_served_and_saved_as_it_came(device, tmp_path):
    sizes = ROUTED | {"moe_intermediate_size": 192}
    folder, twin = write_checkpoint(tiny("qwen3_moe", **sizes), native_fp8(), tmp_path)
    model = integration.load(folder, device_map=device)
    assert experts_of(model).w_up._format != "fp8_block"
    assert_same_to_rounding(model, twin, IDS)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "saved")
    assert same_logits(integration.load(tmp_path / "saved", device_map=device), model)


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "mxfp8"])
@pytest.mark.parametrize("name", MODELS)
def test_quantize_model_takes_them(name, format, tmp_path):
    before = logits_of(model := MODELS[name](), IDS, routes := {})
    integration.quantize_model(model, {"experts": format})
    assert isinstance(experts_of(model).w_up, nk.PackedWeight)
    assert 1e-3 < error_of(logits_of(model, IDS, routes), before) < 0.06
    model.save_pretrained(tmp_path)
    assert same_logits(integration.load(tmp_path), model)


def test_a_limit_on_plain_swiglu_is_found(monkeypatch):
    def clamped(self, h):
        gate, up = h.chunk(2, -1)
        return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)

    module = (model := tiny("qwen3_moe", **ROUTED)).model.layers[0].mlp.experts
    module.limit = 0.5
    monkeypatch.setattr(type(module), "_apply_gate", clamped)
    before = logits_of(model, IDS, routes := {})
    assert experts_of(integration.quantize_model(model, {"experts": "fp8"})).limit == 0.5
    assert error_of(logits_of(model, IDS, routes), before) < 0.02
