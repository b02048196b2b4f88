"""Checkpoints through transformers' from_pretrained."""

import copy
import json
import re
import runpy
import warnings

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import nvrtc_kernels as nk
from nvrtc_kernels.integrations.transformers import quantize_model, set_batch_invariant
from nvrtc_kernels.integrations.transformers.experts import QuantExperts
from tests.support.paths import GOLDEN, ROOT
from tests.support.twins import assert_same_to_rounding, edited, error_of, load, logits_of, tiny, write_twin

NAMES = sorted(folder.name for folder in GOLDEN.glob("tiny_*"))
LLAMA, MOE, NEMOTRON, HYBRID = (f"tiny_{name}_mixed" for name in ("llama", "qwen3_moe", "nemotron_h", "qwen3_5"))
COMPRESSED = "tiny_ct_llama_mixed"
EXPORTED = load_file(GOLDEN / "logits.safetensors")
IDS = EXPORTED["input_ids"]
DOWN, Q, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


def ours(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nk.QuantLinear | QuantExperts)}


def same_logits(first, second):
    return torch.equal(logits_of(first, IDS), logits_of(second, IDS))


@pytest.mark.parametrize("name", NAMES)
def test_the_twins_give_the_logits_of_the_exporters_own_dequantised_weights(name, tmp_path):
    twin = load(write_twin(GOLDEN / name, tmp_path / "twin"), dtype=torch.float32)
    # compressed-tensors dequantises to bf16.
    assert error_of(logits_of(twin, IDS), EXPORTED[name]) < (1e-2 if name == COMPRESSED else 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_gives_its_twins_logits(name, device, each_dtype, tmp_path):
    model, report = load(GOLDEN / name, device, dtype=each_dtype, output_loading_info=True)
    assert not any(report.values())
    quantised = [key for key in load_file(GOLDEN / name / "model.safetensors") if key.endswith(".weight_scale")]
    assert len(quantised) == sum(key.endswith(".weight_scale") for key in model.state_dict())
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    assert_same_to_rounding(model, write_twin(GOLDEN / name, tmp_path / "twin"), IDS)


def test_the_comparison_notices_one_scale_that_is_a_tenth_off(tmp_path):
    with edited(MOE, tmp_path / "off") as (tensors, _):
        tensors[f"{EXPERTS}.1.up_proj.weight_scale_2"] *= 1.1
    with pytest.raises(AssertionError):
        assert_same_to_rounding(
            load(tmp_path / "off", dtype=torch.float16), write_twin(GOLDEN / MOE, tmp_path / "twin"), IDS
        )
    assert_same_to_rounding(
        load(tmp_path / "off", dtype=torch.float16), write_twin(tmp_path / "off", tmp_path / "its twin"), IDS
    )


@pytest.mark.filterwarnings("ignore:.*16-bit activations")
@pytest.mark.parametrize("name", ["tiny_llama_fp8", NEMOTRON])
@pytest.mark.parametrize("only", ["config", "hf_quant_config", "config without a method"])
def test_either_config_file_is_enough(name, only, tmp_path):
    with edited(name, tmp_path / "model") as (_, files):
        if only == "hf_quant_config":
            del files["config"]["quantization_config"]
        elif files.pop("hf_quant_config") and only != "config":
            del files["config"]["quantization_config"]["quant_method"]
    expected = load(GOLDEN / name)
    assert same_logits(load(tmp_path / "model"), expected)
    assert same_logits(type(expected).from_pretrained(tmp_path / "model", use_kernels=False), expected)


def test_a_hub_models_quant_file_is_found_in_the_cache(tmp_path):
    repo, commit = tmp_path / "models--someone--tiny", "a" * 40
    with edited("tiny_llama_fp8", repo / "snapshots" / commit) as (_, files):
        del files["config"]["quantization_config"]
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    assert same_logits(load("someone/tiny", cache_dir=tmp_path, local_files_only=True), load(GOLDEN / "tiny_llama_fp8"))


def test_a_layer_split_over_files_and_layers_that_the_model_lacks(tmp_path):
    with edited(LLAMA, tmp_path / "model") as (tensors, _):
        tensors["mtp.fc.weight"] = torch.zeros(16, 16, dtype=torch.int8)
    (tmp_path / "model" / "model.safetensors").unlink()
    places = {key: f"part{index % 3}.safetensors" for index, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == file}, tmp_path / "model" / file)
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert same_logits(load(tmp_path / "model"), load(GOLDEN / LLAMA))


def test_the_language_model_of_a_multimodal_checkpoint_and_a_model_without_its_head(tmp_path):
    with edited(HYBRID, tmp_path / "model") as (_, files):
        text = files["config"]
        files["config"] = {"model_type": "qwen3_5", "text_config": text, "dtype": "bfloat16"}
        del text["quantization_config"]
    assert same_logits(load(tmp_path / "model"), load(GOLDEN / HYBRID))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        body = transformers.AutoModel.from_pretrained(GOLDEN / MOE, use_kernels=False)
    assert len(ours(body)) == 10
    assert torch.equal(body(IDS).last_hidden_state, load(GOLDEN / MOE).model(IDS).last_hidden_state)


@pytest.mark.parametrize(
    ("name", "said"),
    [("tiny_llama_nvfp4", 1), (MOE, 1), (COMPRESSED, 1), ("tiny_llama_w4a16_nvfp4", 0), ("tiny_llama_fp8_pb_wo", 0)],
)
def test_it_says_once_that_activations_stay_in_16_bits(name, said):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logits_of(transformers.AutoModelForCausalLM.from_pretrained(GOLDEN / name, use_kernels=False), IDS)
    assert sum("16-bit activations" in str(warning.message) for warning in caught) == said


def test_float32_becomes_bf16_with_a_warning():
    with pytest.warns(UserWarning, match="loading as torch.bfloat16"):
        assert load(GOLDEN / LLAMA, dtype=torch.float32).dtype == torch.bfloat16


def set_algorithm(files, algorithm, layer=None):
    for settings in (files["config"]["quantization_config"], files["hf_quant_config"]["quantization"]):
        (settings["quantized_layers"][layer] if layer else settings)["quant_algo"] = algorithm


def drop(tensors, prefix):
    for key in [key for key in tensors if key.startswith(prefix)]:
        del tensors[key]


FAULTS = {
    "no block scales": (LLAMA, lambda t, f: t.pop(f"{DOWN}.weight_scale"), f"{DOWN}: its weight_scale is missing"),
    "no global scale": (LLAMA, lambda t, f: t.pop(f"{DOWN}.weight_scale_2"), f"{DOWN}: its global scale"),
    "no FP8 scale": (LLAMA, lambda t, f: t.pop(f"{Q}.weight_scale"), f"{Q}: its weight_scale is missing"),
    "no weight": (LLAMA, lambda t, f: t.pop(f"{Q}.weight"), f"{Q}: it has a weight_scale, but no quantised weight"),
    "NaN FP8 scale": (LLAMA, lambda t, f: t[f"{Q}.weight_scale"].fill_(torch.nan), f"{Q}: weight_scale holds NaN"),
    "NaN block scale": (
        MOE,
        lambda t, f: t[f"{EXPERTS}.2.up_proj.weight_scale"].view(torch.uint8)[3, 1].fill_(0x7F),
        f"{EXPERTS}.2.up_proj: weight_scale holds NaN at [3, 1]",
    ),
    "zero divisor": (COMPRESSED, lambda t, f: t[f"{DOWN}.weight_global_scale"].zero_(), f"{DOWN}: global_scale holds"),
    "an expert's scale": (
        MOE,
        lambda t, f: t.pop(f"{EXPERTS}.3.down_proj.weight_scale_2"),
        f"{EXPERTS}.3.down_proj: its global scale",
    ),
    "an expert": (MOE, lambda t, f: drop(t, f"{EXPERTS}.1."), f"the checkpoint has no {EXPERTS}.1."),
    "an expert too many": (MOE, lambda t, f: f["config"].update(num_local_experts=3, num_experts=3), f"{EXPERTS}.3."),
    "stacked experts": (
        MOE,
        lambda t, f: t.update({f"{EXPERTS}.down_proj": torch.zeros(4, 128, 24, dtype=torch.uint8)}),
        f"{EXPERTS}.down_proj: the checkpoint also has {EXPERTS}.0.down_proj.weight",
    ),
    "a layer's algorithm": (
        LLAMA,
        lambda t, f: set_algorithm(f, "NVFP4_AWQ", DOWN),
        f"{DOWN}: quant_algo NVFP4_AWQ is not supported",
    ),
    "the algorithm": ("tiny_llama_nvfp4", lambda t, f: set_algorithm(f, "NVFP4_SVD"), "_proj: quant_algo NVFP4_SVD"),
    "another format": (LLAMA, lambda t, f: set_algorithm(f, "FP8", DOWN), f"{DOWN}: the config says fp8, but"),
    "a further factor": (
        LLAMA,
        lambda t, f: t.update({f"{DOWN}.pre_quant_scale": torch.ones(256)}),
        f"{DOWN}: no supported format has a tensor named pre_quant_scale",
    ),
    "another shape": (LLAMA, lambda t, f: f["config"].update(intermediate_size=512), "_proj: its shape is ["),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_with_the_layers_name(fault, tmp_path):
    name, damage, cause = FAULTS[fault]
    with edited(name, tmp_path / "model") as contents:
        damage(*contents)
    with pytest.raises((ValueError, nk.UnsupportedError), match=re.escape(cause)):
        load(tmp_path / "model")


def test_an_uncalibrated_expert_loads(tmp_path):
    with edited(MOE, tmp_path / "model") as (tensors, _):
        del tensors[f"{EXPERTS}.3.up_proj.input_scale"]
        tensors[f"{EXPERTS}.2.down_proj.input_scale"].fill_(torch.nan)
    assert same_logits(load(tmp_path / "model"), load(GOLDEN / MOE))


@pytest.mark.parametrize("case", ["GELU", "one expert in FP8", "embedding"])
def test_what_no_kernel_serves_is_dequantised_with_a_warning(case, tmp_path):
    with edited(MOE, tmp_path / "model") as (tensors, files):
        del files["hf_quant_config"]
        listed = files["config"]["quantization_config"]["quantized_layers"]
        if case == "GELU":
            files["config"]["hidden_act"] = "gelu"
        else:
            layer, shape = (
                ("model.embed_tokens", (64, 128)) if case == "embedding" else (f"{EXPERTS}.1.up_proj", (48, 128))
            )
            drop(tensors, layer)
            tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"], _ = nk.quantize(
                torch.randn(shape) / 12, "fp8"
            )
            listed[layer] = {"quant_algo": "FP8"}
    with pytest.warns(UserWarning, match="no kernel serves model.*dequantised"):
        model = load(tmp_path / "model")
    assert_same_to_rounding(model, write_twin(tmp_path / "model", tmp_path / "twin"), IDS)


def test_a_native_fp8_model_that_modelopt_requantised(tmp_path):
    with edited(LLAMA, tmp_path / "model") as (tensors, files):
        del files["hf_quant_config"]
        config = files["config"]["quantization_config"]
        config.update(quant_method="fp8", weight_block_size=[128, 128])
        for layer in [name for name in config["quantized_layers"] if "self_attn" in name]:
            del config["quantized_layers"][layer], tensors[f"{layer}.input_scale"]
            tensors[f"{layer}.weight_scale_inv"] = tensors.pop(f"{layer}.weight_scale").reshape(1, 1)
    model = load(tmp_path / "model")
    assert model.get_submodule(Q).weight.format == "fp8_block"
    assert_same_to_rounding(model, write_twin(GOLDEN / LLAMA, tmp_path / "twin"), IDS)


def test_a_bias_that_the_model_has_no_place_for_is_reported(tmp_path):
    with edited(LLAMA, tmp_path / "model") as (tensors, _):
        tensors[f"{Q}.bias"] = torch.ones(128)
    assert set(load(tmp_path / "model", output_loading_info=True)[1]["unexpected_keys"]) == {f"{Q}.bias"}


@pytest.mark.gpu
def test_a_model_that_accelerate_dispatches_keeps_its_hooks(dtype):
    """Two spellings of one device count as two devices."""
    options = {"dtype": dtype, "attn_implementation": "nvrtc_kernels"}
    model = load(GOLDEN / HYBRID, {"model": 0, "lm_head": "cuda:0"}, **options)
    assert isinstance(model.lm_head, nk.QuantLinear) and model.lm_head._hf_hook.execution_device == "cuda:0"
    assert same_logits(model, load(GOLDEN / HYBRID, "cuda", **options))


def test_other_methods_keep_their_loaders():
    from transformers.quantizers import AutoQuantizationConfig

    assert isinstance(AutoQuantizationConfig.from_dict({"quant_method": "fp8"}), transformers.FineGrainedFP8Config)
    config = json.loads((GOLDEN / COMPRESSED / "config.json").read_text())["quantization_config"]
    integers = copy.deepcopy(config)
    integers["config_groups"]["group_0"]["weights"]["type"] = "int"
    for theirs in (integers, config | {"transform_config": {"config_groups": {}}}):
        try:
            assert isinstance(AutoQuantizationConfig.from_dict(theirs), transformers.CompressedTensorsConfig)
        except ImportError as error:
            assert "compressed" in str(error)


def test_device_maps_count_packed_weights_and_refuse_offloading(tmp_path):
    size = (GOLDEN / MOE / "model.safetensors").stat().st_size
    assert same_logits(load(GOLDEN / MOE, "auto", max_memory={"cpu": size}), load(GOLDEN / MOE))
    with pytest.raises(nk.UnsupportedError, match="offloads"):
        load(GOLDEN / MOE, "auto", max_memory={"cpu": size // 2}, offload_folder=tmp_path)


@pytest.mark.parametrize("name", [MOE, NEMOTRON, HYBRID, COMPRESSED, "tiny_llama_fp8_pb_wo"])
def test_saving_keeps_every_tensor(name, tmp_path):
    model = load(GOLDEN / name)
    model.save_pretrained(tmp_path)
    assert same_logits(load(tmp_path), model)
    before, after = (load_file(folder / "model.safetensors") for folder in (GOLDEN / name, tmp_path))
    assert len(before) == len(after)
    if name != COMPRESSED:  # which is saved in ModelOpt's layout
        for key, tensor in before.items():
            assert torch.equal(after[key].float().squeeze(), tensor.float().squeeze()), key


def test_a_model_moves_converts_copies_and_reloads(device, dtype):
    model, expected = load(GOLDEN / MOE), load(GOLDEN / MOE, device, dtype=dtype)
    moved = copy.deepcopy(model).to(device, dtype)
    state = {key: tensor for key, tensor in moved.state_dict().items() if "proj" in key}
    assert all(torch.equal(tensor.float(), expected.state_dict()[key].float()) for key, tensor in state.items())
    key = f"{EXPERTS}.0.gate_proj.weight_scale_2"
    before, original = logits_of(moved, IDS), moved.state_dict()
    moved.load_state_dict(original | {key: 2 * original[key]})
    assert error_of(logits_of(moved, IDS), before) > 0.05
    moved.load_state_dict(original)
    assert torch.equal(logits_of(moved, IDS), before)
    del original[key]
    with pytest.raises(RuntimeError, match="loads only as a whole"):
        moved.load_state_dict(original, strict=False)


@pytest.mark.parametrize("name", [MOE, NEMOTRON, HYBRID])
def test_verifying_9_and_18_tokens_gives_the_bits_of_one_at_a_time(name, device, dtype):
    model, calls = load(GOLDEN / name, device, dtype=dtype), {}
    set_batch_invariant(model)
    hooks = [each.register_forward_pre_hook(calls.__setitem__) for each in ours(model).values()]
    logits_of(model, torch.randint(64, (4, 18)))
    for hook in hooks:
        hook.remove()
    assert len(calls) == len(hooks) > 4
    for module, inputs in calls.items():
        inputs = [tensor.flatten(0, -2) for tensor in inputs]
        alone = torch.cat([module(*(tensor[row : row + 1] for tensor in inputs)) for row in range(72)])
        for rows in (9, 18, 72):
            assert torch.equal(module(*(tensor[:rows] for tensor in inputs)), alone[:rows])


def test_integer_formats_are_refused_because_modelopts_layout_cannot_hold_them():
    model = tiny("qwen2")
    with pytest.raises(nk.UnsupportedError, match="int4"):
        quantize_model(model, "int4")
    assert not ours(model)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "fp8_block", "mxfp4", "mxfp8"])
def test_a_model_quantised_in_place_is_saved_as_a_checkpoint(format, device, dtype, tmp_path):
    model = tiny("mixtral", dtype, num_local_experts=4, tie_word_embeddings=True).to(device)
    routes = {}
    before = logits_of(model, IDS, routes)
    assert quantize_model(model, format) is model
    assert len(ours(model)) == 5 and model.lm_head.weight is model.model.embed_tokens.weight
    assert 0.01 < error_of(logits_of(model, IDS, routes), before) < (0.4 if "fp4" in format else 0.12)
    model.save_pretrained(tmp_path)
    again = load(tmp_path, device)
    assert len(ours(again)) == 5 and same_logits(again, model)


def test_formats_by_pattern_with_biases_and_a_tied_head(tmp_path):
    model = tiny("qwen2", tie_word_embeddings=True)
    torch.nn.init.normal_(model.model.layers[0].self_attn.q_proj.bias)
    quantize_model(model, {"*.mlp.*": "nvfp4", "self_attn": "fp8", "lm_head": "mxfp8"}, exclude=["o_proj"])
    formats = {name.rpartition(".")[2]: module.weight.format for name, module in ours(model).items()}
    assert formats == {"lm_head": "mxfp8"} | {f"{name}_proj": "fp8" for name in "qkv"} | {
        f"{name}_proj": "nvfp4" for name in ("gate", "up", "down")
    }
    model.save_pretrained(tmp_path / "model")
    assert_same_to_rounding(load(tmp_path / "model"), write_twin(tmp_path / "model", tmp_path / "twin"), IDS)
    assert same_logits(load(tmp_path / "model"), model)


def test_quantising_refuses_before_it_changes_anything():
    model = tiny("llama", intermediate_size=72)
    for error, cause, arguments in [
        (ValueError, "unknown format", {"format": "int3"}),
        (ValueError, "'mlp.upp' matches no", {"exclude": ["mlp.upp"]}),
        (ValueError, "no layer to quantise.*multiple of 16", {"format": {"down_proj": "fp8"}}),
        (TypeError, "load the model with dtype", {"model": copy.deepcopy(model).float()}),
    ]:
        with pytest.raises(error, match=cause):
            quantize_model(**{"model": model} | arguments)
    broken = copy.deepcopy(model)
    broken.model.layers[0].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match="up_proj holds NaN"):
        quantize_model(broken)
    assert not ours(model) and not ours(broken)
    with pytest.warns(UserWarning, match="1 layers stay unquantised, such as model.layers.0.mlp.down_proj"):
        assert len(ours(quantize_model(model))) == 6


def test_the_example_generates_text(tmp_path, monkeypatch, capsys):
    with edited(MOE, tmp_path / "model"):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "model"), "w5 w9", "--tokens", "3", "--device", "cpu"])
    with pytest.warns(UserWarning, match="16-bit activations"):
        runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
    expected = load(GOLDEN / MOE, attn_implementation="nvrtc_kernels").generate(
        torch.tensor([[5, 9]]), max_new_tokens=3
    )
    assert capsys.readouterr().out.split() == [f"w{index}" for index in expected[0, 2:].tolist()]
