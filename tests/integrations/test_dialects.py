"""AWQ, GPTQ, compressed-tensors' integers and native FP8, through load() and prewarm."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers.auto import AutoQuantizationConfig

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints.sources import Source, find_source
from nvrtc_kernels.checkpoints.stored import StoredModel
from nvrtc_kernels.integrations import transformers as integration
from nvrtc_kernels.integrations.transformers.config import ModelOptConfig
from nvrtc_kernels.integrations.transformers.experts import pack_onto
from nvrtc_kernels.models.layers import list_layers
from tests.integrations.test_loading import DOWN, IDS, ours, same_logits
from tests.support.dialects import awq, compressed, gptq, native_fp8, write_checkpoint
from tests.support.paths import GOLDEN
from tests.support.twins import assert_same_to_rounding, error_of, load, logits_of, tiny, write_twin

FLOAT = {"config_groups": {"all": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8}}}}
MAKERS_LOGITS = load_file(GOLDEN / "dialects" / "logits.safetensors")
MAKERS_FILES = {
    "autoawq_int4_g128": awq(),
    "gptq_v1_int4_sym": gptq(),
    "gptq_v1_int4_asym": gptq(sym=False),
    "gptq_v1_int8_sym": gptq(8),
    "gptq_v2_int4_asym": gptq(sym=False, version="gptq_v2"),
    "ct_int4_g128": compressed(),
    "ct_int4_g32": compressed(group=32),
    "ct_int4_g128_asym": compressed(symmetric=False),
    "ct_int8": compressed(8),
    "ct_fp8_dynamic": (FLOAT, None),
    "fp8_block_128": native_fp8(),
    "fp8_block_128_ue8m0": native_fp8(),
    "fp8_block_32_ue8m0": native_fp8(32),
}
DIALECTS = {
    "awq": awq(),
    "awq in capitals": awq(64, quant_method="AWQ", version="GEMM"),
    "gptq": gptq(),
    "gptq v1 with zero points": gptq(group=32, sym=False),
    "gptq v2 by rows": gptq(8, -1, False, "gptq_v2", desc_act=True),
    "packed": compressed(group=32),
    "packed with fp32 scales": compressed(8, 64, False, dtype=torch.float32),
    "signed bytes": compressed(8, None, packed=False),
    "signed nibbles": compressed(4, 64, False, packed=False),
    "fp8 blocks": native_fp8(fmt="float8_e4m3fn"),
    "fp8 blocks of 32": native_fp8(32, e8m0=True),
    "fp8": native_fp8(None),
}


def small(kind, dtype=torch.float16):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return tiny(kind, dtype, hidden_size=256, intermediate_size=384, **experts if kind == "qwen3_moe" else {})


def weights_of(model):
    return [w for module in ours(model).values() for w in vars(module).values() if isinstance(w, nk.PackedWeight)]


@pytest.mark.parametrize("name", MAKERS_FILES)
def test_the_reader_agrees_with_the_tool_that_wrote_the_file(name, tmp_path):
    tensors, path = load_file(GOLDEN / f"{name}.safetensors"), tmp_path / "model.safetensors"
    exact = tensors.pop("dequantized")
    save_file({f"{DOWN}.{leaf}": tensor for leaf, tensor in tensors.items()}, path)
    stored = StoredModel([path], Source({"quantization_config": MAKERS_FILES[name][0]}, {}))
    layer = stored.describe(DOWN)
    w = pack_onto(stored.read(layer), layer.format, torch.float16, torch.device("cpu"))
    assert torch.equal(nk.dequantize(w).to(exact.dtype), exact)


@pytest.mark.parametrize("name", MAKERS_LOGITS)
def test_a_makers_checkpoint_gives_the_logits_of_its_own_dequantised_weights(name, device, tmp_path):
    twin = write_twin(folder := GOLDEN / "dialects" / name, tmp_path / "twin")
    assert error_of(logits_of(load(twin, dtype=torch.float32), IDS), MAKERS_LOGITS[name]) < 1e-5
    model = integration.load(folder, device_map=device, dtype=torch.float16)
    assert len(ours(model)) == (7 if "dense" in name else 5)
    assert_same_to_rounding(model, twin, IDS)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("name", DIALECTS)
def test_a_checkpoint_gives_its_twins_logits_on_the_layers_that_prewarm_lists(name, kind, device, tmp_path):
    folder, twin = write_checkpoint(small(kind), DIALECTS[name], tmp_path)
    model, report = integration.load(folder, device_map=device, output_loading_info=True)
    assert not any(report.values()) and len(ours(model)) == (7 if kind == "qwen2" else 5)
    assert_same_to_rounding(model, twin, IDS)
    listing = list_layers(find_source(folder), [1])
    listed = {(layer.format, layer.n, layer.k) for layer in listing.layers}
    assert not listing.skipped and {(w._format, *w.shape[-2:]) for w in weights_of(model)} <= listed


@pytest.mark.parametrize("name", ["awq", "gptq v2 by rows", "fp8 blocks of 32"])
def test_what_no_save_can_hold_still_reloads_and_changes_dtype(name, tmp_path):
    first, second = (
        integration.load(write_checkpoint(small("qwen3_moe"), DIALECTS[name], tmp_path / each)[0]) for each in "ab"
    )
    assert not same_logits(first, second)
    second.load_state_dict(first.state_dict())
    assert same_logits(first, second)
    before = [nk.dequantize(w) for w in weights_of(first)]
    torch.nn.Module.to(first, torch.bfloat16)
    assert all(
        w.dtype == torch.bfloat16 and torch.equal(nk.dequantize(w), each)
        for w, each in zip(weights_of(first), before, strict=True)
    )
    with pytest.raises(ValueError, match="not serializable"), pytest.warns(match="layout, which cannot hold"):
        first.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_native_fp8_is_saved_with_its_values(tmp_path):
    model = integration.load(write_checkpoint(small("qwen3_moe"), native_fp8(e8m0=True), tmp_path)[0])
    model.save_pretrained(tmp_path / "saved")
    assert same_logits(integration.load(tmp_path / "saved"), model)


def test_gptqs_patterns_give_layers_their_own_formats():
    dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}
    config = small("qwen2").config.to_dict() | {"quantization_config": gptq(dynamic=dynamic, lm_head=True)[0]}
    layers = list_layers(Source(config, {}), [1]).layers
    formats = {name.rpartition(".")[2]: layer.format for layer, names in layers.items() for name in names}
    assert "o_proj" not in formats
    assert formats.items() >= {"down_proj": "int8_g64", "up_proj": "int4_g128", "lm_head": "int4_g128"}.items()


def change(leaf, edit):
    return lambda tensors, _: tensors.update({f"{DOWN}.{leaf}": edit(tensors[f"{DOWN}.{leaf}"]).contiguous()})


def drop(leaf):
    return lambda tensors, _: tensors.pop(f"{DOWN}.{leaf}")


def say(**settings):
    return lambda _, config: config.update(settings)


FAULTS = [
    (gptq(), say(desc_act=True), "act-order"),
    (gptq(), change("g_idx", lambda g_idx: g_idx.flip(0)), f"{DOWN}: its g_idx .* act-order"),
    (gptq(), say(bits=3), "int3 with a scale per 128 is not supported"),
    (gptq(), say(bits=8), "the config says int8_g128, but the tensors are"),
    (gptq(), say(group_size=64), "the config says int4_g64, but the tensors are"),
    (gptq(), say(checkpoint_format="marlin"), "checkpoint_format marlin"),
    (gptq(sym=False), say(sym=True), "says that it is symmetric"),
    (gptq(), say(quant_method="awq"), "the config says int4_g128_zp, but the tensors are"),
    (gptq(), drop("scales"), f"{DOWN}: its scales is missing"),
    (awq(), say(version="gemv"), "AWQ's layout gemv"),
    (awq(), say(quant_method="bitsandbytes"), "quant_method bitsandbytes is not supported"),
    (awq(), say(quant_method=None), "names no quantised layer"),
    (awq(), drop("qzeros"), f"{DOWN}: its qzeros is missing"),
    (awq(), change("qzeros", lambda zeros: zeros[1:]), f"{DOWN}: its qzeros must be int32 of shape .3, 32."),
    (awq(), change("scales", lambda scales: scales * torch.nan), f"{DOWN}: weight_scale"),
    (compressed(actorder="group"), say(), "act-order"),
    (compressed(), say(transform_config={"config_groups": {"v": {}}}), "own loader applies transforms"),
    (compressed(symmetric=False), drop("weight_zero_point"), f"{DOWN}: its weight_zero_point is missing"),
    (compressed(packed=False), change("weight", lambda codes: codes * 2), f"{DOWN}: .* do not fit 4 bits"),
    (native_fp8(16), say(), "weight_block_size .16, 16. is not supported"),
]


@pytest.mark.parametrize(("dialect", "edit", "cause"), FAULTS, ids=[fault[2][-30:] for fault in FAULTS])
def test_what_cannot_be_served_exactly_is_refused_by_name(dialect, edit, cause, tmp_path):
    folder, _ = write_checkpoint(small("qwen2"), dialect, tmp_path, edit)
    with pytest.raises((ValueError, nk.UnsupportedError), match=cause):
        integration.load(folder)


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8 blocks"])
def test_only_load_takes_them_from_transformers(name, tmp_path):
    integration.load(write_checkpoint(small("qwen2"), DIALECTS[name], tmp_path)[0])
    assert not isinstance(AutoQuantizationConfig.from_dict(dict(DIALECTS[name][0])), ModelOptConfig)
