"""A loaded model keeps what its checkpoint held, and behaves as transformers' other tools expect."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nvrtc_kernels as nk
from nvrtc_kernels.integrations.transformers import quantize_model
from tests.integrations.test_loading import COMPRESSED, IDS, LLAMA, MOE, NAMES, ours, same_logits
from tests.support.paths import GOLDEN
from tests.support.twins import edited, error_of, load, logits_of, tiny, write_twin

pytestmark = pytest.mark.filterwarnings("ignore:no kernel serves")


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(found[key].double().flatten(), tensor.double().flatten()), key


@pytest.mark.parametrize("name", [name for name in NAMES if name != COMPRESSED])
def test_every_name_and_value_survives_a_save(name, tmp_path):
    """Beside its own tensors, the checkpoint gets some that the model has no use for."""
    with edited(name, tmp_path / "model") as (tensors, _):
        layer = next(key for key in tensors if ".layers.0." in key).partition(".layers.0.")[0] + ".layers.0"
        tensors |= {f"{layer}.attn.k_proj.k_scale": torch.tensor(0.5), "mtp.fc.weight": torch.randn(4, 4)}
    assert_same_tensors(saved(load(tmp_path / "model"), tmp_path / "saved")[0], tensors)


def test_the_kv_scales_of_unquantised_attention_and_their_config_entry_survive(tmp_path):
    with edited("tiny_llama_nvfp4", tmp_path / "model") as (tensors, files):
        dense = load_file(write_twin(GOLDEN / "tiny_llama_nvfp4", tmp_path / "twin") / "model.safetensors")
        for key in [key for key in tensors if "self_attn" in key]:
            del tensors[key]
        tensors |= {key: tensor.bfloat16() for key, tensor in dense.items() if "self_attn" in key}
        tensors |= {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.25) for x in "kv"}
        files["hf_quant_config"]["quantization"]["kv_cache_quant_algo"] = "FP8"
    found, config = saved(load(tmp_path / "model"), tmp_path / "saved")
    assert_same_tensors(found, tensors)
    assert config["quantization_config"]["kv_cache_quant_algo"] == "FP8"


def test_dequantised_experts_are_saved_as_they_came_unless_they_changed(tmp_path):
    with edited(MOE, tmp_path / "model") as (tensors, files):
        files["config"]["hidden_act"] = "gelu"
    model = load(tmp_path / "model")
    assert_same_tensors(saved(model, tmp_path / "same")[0], tensors)
    model.model.layers[0].mlp.experts.down_proj.data.mul_(2)
    saved(model, tmp_path / "changed")
    assert same_logits(load(tmp_path / "changed"), model)


def test_mixtral_keeps_its_own_names(tmp_path):
    model = tiny("mixtral", num_local_experts=2)
    plain, _ = saved(model, tmp_path / "plain")
    first, config = saved(quantize_model(model), tmp_path / "first")
    assert {key for key in first if "scale" not in key} == plain.keys() and any(".w3." in key for key in plain)
    listed = config["quantization_config"]["quantized_layers"]
    assert len(listed) == 5 and all(any(key.startswith(f"{layer}.") for key in first) for layer in listed)
    assert_same_tensors(saved(load(tmp_path / "first"), tmp_path / "second")[0], first)


def test_a_weight_only_save_does_not_warn_of_quantised_activations(tmp_path):
    quantize_model(tiny("llama"), "fp8").save_pretrained(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ours(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False))
    assert not [each for each in caught if "activations" in str(each.message)]


def test_a_save_without_our_import_fails_or_warns_as_the_docs_say(tmp_path):
    for format in ("fp8", "nvfp4"):
        quantize_model(tiny("llama"), format).save_pretrained(tmp_path / format)
    script = "from transformers import AutoModelForCausalLM as M; M.from_pretrained('fp8'); print('loaded')"
    command = [sys.executable, "-c", f"{script}; M.from_pretrained('nvfp4'); print('too')"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert found.stdout.split() == ["loaded"] and "Unknown quantization type, got modelopt" in found.stderr
    assert "MISMATCH" in found.stderr


def test_the_memory_footprint_counts_packed_weights():
    model = load(GOLDEN / MOE)
    stored = (GOLDEN / MOE / "model.safetensors").stat().st_size
    assert 0.85 * stored < model.get_memory_footprint() < 1.25 * stored


def test_a_gradient_through_a_loaded_model_is_refused():
    model = load(GOLDEN / LLAMA)
    inputs = model.model.embed_tokens(IDS).detach().requires_grad_()
    logits = model(inputs_embeds=inputs).logits
    assert torch.equal(logits.float(), logits_of(model, IDS))
    with pytest.raises(nk.UnsupportedError, match="no backward pass"):
        logits.sum().backward()


@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_a_lora_adapter_gives_the_adapted_twins_logits(through, device, tmp_path):
    peft = pytest.importorskip("peft")
    twin = load(write_twin(GOLDEN / LLAMA, tmp_path / "twin"), dtype=torch.float32)
    before = logits_of(twin, IDS)
    twin = peft.get_peft_model(twin, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    twin.save_pretrained(tmp_path / "adapter")
    model = load(GOLDEN / LLAMA, device, dtype=torch.float16)
    if through == "peft":
        model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
        with pytest.raises(nk.UnsupportedError, match="cannot be merged"):
            model.merge_adapter()
    else:
        model.load_adapter(str(tmp_path / "adapter"))
    exact = logits_of(twin, IDS)
    assert error_of(before, exact) > 0.1 and error_of(logits_of(model, IDS), exact) < 3e-3
