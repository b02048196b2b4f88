"""Configs -> layers. Expected shapes are the models' published ones."""

import copy
import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints.presets import PRESETS
from nvrtc_kernels.checkpoints.sources import Source, find_source
from nvrtc_kernels.models.layers import Experts, Listing, add_attention, list_layers
from tests.support.paths import GOLDEN

LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 1024,
}
DEEPSEEK_V4 = {"model_type": "deepseek_v4", "hidden_size": 4096, "vocab_size": 129280, "num_hidden_layers": 3}
DEEPSEEK_V4 |= {"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1024}
DEEPSEEK_V4 |= {"o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128}
DEEPSEEK_V4 |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "swiglu_limit": 10.0}
DEEPSEEK_V4 |= {"compress_ratios": [0, 128, 4], "expert_dtype": "fp4", "num_nextn_predict_layers": 1}
DEEPSEEK_V4["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def shapes(model, tp=1, op="linear", **options):
    """As text: "nvfp4 512x1536"."""
    listing = list_layers(model if isinstance(model, Source) else find_source(model), [tp], **options)
    assert not listing.skipped
    return {f"{layer.format} {layer.n}x{layer.k}" for layer in listing.layers if layer.op == op}


def expect(**by_format):
    return {f"{format} {shape}" for format, spaced in by_format.items() for shape in spaced.split()}


def llama(quantization, **changes):
    return Source(LLAMA | changes | {"quantization_config": quantization}, {})


def skipped(source, tp=1):
    return "; ".join(
        f"{', '.join(sorted(names))}: {reason}" for (_, reason), names in list_layers(source, [tp]).skipped.items()
    )


def test_qwen_hybrid():
    nvfp4, fp8 = "34816x5120 17408x5120 5120x17408 248320x5120", "14336x5120 12288x5120 1024x5120 5120x6144"
    assert shapes("qwen3.8-27b") == expect(nvfp4=nvfp4, fp8=f"{fp8} 16384x5120 10240x5120 6144x5120")
    assert expect(nvfp4="4352x5120 5120x2176 31040x5120", fp8="2048x5120 256x5120") <= shapes("qwen3.8-27b", 8)


def test_nemotron_shards():
    fp8 = "4640x4096 4096x2048 1344x4096 4096x1344 1024x4096"
    assert shapes("nemotron-3-super", 4) == expect(fp8=fp8, nvfp4="4096x1344")
    assert shapes("nemotron-3-super", 4, "moe") == expect(nvfp4="672x1024 1024x672")
    assert shapes("nemotron-3-super", 4, "moe", expert_parallel=True) == expect(nvfp4="2688x1024 1024x2688")
    assert expect(fp8="2320x4096 672x4096") <= shapes("nemotron-3-super", 8)


def test_deepseek_llama_and_qwen_experts():
    attention = "2112x7168 1536x7168 576x7168 24576x1536 32768x512 7168x16384"
    mlps = "36864x7168 18432x7168 7168x18432 4096x7168 2048x7168 7168x2048"
    assert shapes("deepseek-v3") == expect(fp8_block=f"{attention} {mlps}")
    assert expect(fp8_block="576x7168 3072x1536 7168x2048 7168x256") <= shapes("deepseek-v3", 8)
    dense = "6144x4096 4096x4096 1024x4096 28672x4096 14336x4096 4096x14336 128256x4096"
    assert shapes("llama-3.1-8b", format="mxfp8") == expect(mxfp8=dense)
    assert shapes("qwen3-30b-a3b", op="moe") == expect(fp8_block="1536x2048 2048x768")


@pytest.mark.parametrize("folder", sorted(GOLDEN.glob("tiny_llama_*")), ids=lambda folder: folder.name)
def test_real_exports_agree_with_their_tensors(folder, tmp_path):
    """Each config file alone must give what the safetensors headers give."""
    config = json.loads((folder / "config.json").read_text())
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    from_headers = shapes(Source(plain | {"model_type": "unheard_of"}, {}, folder))
    if "pb_wo" in folder.name:  # a single block's scale looks like a tensor's
        from_headers = {shape.replace("fp8 ", "fp8_block ") for shape in from_headers}
        from_headers |= {"fp8_block_64x128 256x128"}  # the fused qkv, whose k has 64 rows
    assert len(from_headers) >= 4
    assert shapes(Source(config, {})) == from_headers
    assert shapes(Source(plain, json.loads((folder / "hf_quant_config.json").read_text()))) == from_headers
    assert shapes(folder) == shapes(folder / "config.json") == shapes(folder / "hf_quant_config.json") == from_headers


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("NVFP4", "nvFp4").replace("MIXED_PRECISION", "mixed_precision").encode(),
        lambda text: text.replace("{", '{"time_step_limit": [0.0, Infinity],', 1).encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "letter case", "Infinity"],
)
def test_spellings_of_one_config(spell, tmp_path):
    for name in ("config.json", "hf_quant_config.json"):
        (tmp_path / name).write_bytes(spell((GOLDEN / "tiny_llama_mixed" / name).read_text()))
    assert shapes(tmp_path) == shapes(GOLDEN / "tiny_llama_mixed")


def test_exclusions_match_whole_components():
    def without(*patterns):
        return shapes(llama({"quant_algo": "FP8", "ignore": ["lm_head", *patterns]}))

    attention = expect(fp8="768x512 512x512 128x512")
    assert without("mlp.gate", "model.layers.1*") == attention | expect(fp8="3072x512 1536x512 512x1536")
    assert without("*.mlp.*") == without("model.layers.*.mlp") == without("re:.*mlp") == attention
    assert without("model.language_model.layers.0.mlp", "language_model.model.layers.1.mlp*") == attention
    assert "fp8 768x512" not in without("k_proj")


def mixed(layers):
    return {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {name: {"quant_algo": algo} for name, algo in layers.items()},
    }


def test_mixed_precision_goes_layer_by_layer_and_fuses_only_equals():
    layers = {"0.mlp.gate_proj": "FP8", "0.mlp.up_proj": "NVFP4", "1.mlp.gate_proj": "MXFP4", "1.mlp.up_proj": "MXFP4"}
    source = llama(mixed({f"model.layers.{name}": algo for name, algo in layers.items()}))
    assert shapes(source) == expect(fp8="1536x512", nvfp4="1536x512", mxfp4="1536x512 3072x512")


def test_experts_listed_one_by_one_or_as_a_whole():
    sizes = {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 256}
    source = llama(
        mixed({"model.layers.0.mlp.experts": "NVFP4", "model.layers.1.mlp.experts.3.down_proj": "FP8"}), **sizes
    )
    assert shapes(source, op="moe") == expect(nvfp4="512x512 512x256", fp8="512x256")


def test_experts_that_nk_moe_cannot_run_are_named():
    sizes = {"model_type": "qwen3_moe", "num_local_experts": 4, "moe_intermediate_size": 256}
    assert len(list_layers(llama({"quant_algo": "FP8"}, **sizes), [1]).experts) == 1
    assert "activation gelu" in skipped(llama({"quant_algo": "FP8"}, **sizes, hidden_act="gelu"))
    assert "an alpha of 2" in skipped(llama({"quant_algo": "FP8"}, **sizes, swiglu_alpha=2))
    half = list_layers(llama(mixed({"*.experts.*.down_proj": "FP8"}), **sizes), [1])
    assert not half.experts and "needs both its layers" in half.notes[0]


def attention(config, tp=1):
    add_attention(listing := Listing(), Source(config, {}), [tp])
    found = {(layer.heads, layer.kv_heads, layer.head_dim, layer.value_dim) for layer in listing.attention}
    return found or next(iter(listing.skipped))[1]


def test_attention_heads_per_rank():
    assert attention(PRESETS["llama-3.1-70b"], 4) == {(16, 2, 128, 128)}
    assert attention(PRESETS["llama-3.1-70b"], 16) == {(4, 1, 128, 128)}
    assert attention(PRESETS["deepseek-v3"], 8) == {(16, 16, 192, 128), (16, 1, 64, 512)}
    assert attention({"model_type": "gpt2", "n_embd": 768, "n_head": 12}) == {(12, 12, 64, 64)}
    tower = {"text_config": LLAMA, "vision_config": {"hidden_size": 1152, "num_heads": 16}}
    assert attention(tower) == {(4, 1, 128, 128), (16, 16, 72, 72)}
    assert "4 KV heads do not divide" in attention(PRESETS["qwen3.8-27b"], 6)
    assert "no num_attention_heads" in attention({"model_type": "mamba2", "hidden_size": 768, "num_heads": 24})


def test_compressed_tensors_groups():
    groups = {
        "all": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}},
        "attention": {
            "targets": ["re:.*self_attn.*"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        },
    }
    source = llama({"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]})
    assert shapes(source) == expect(fp8="768x512 512x512 128x512", nvfp4="3072x512 1536x512 512x1536")
    groups["attention"]["weights"] = {"type": "int", "num_bits": 4, "group_size": 128}
    assert shapes(source) == expect(int4_g128="768x512 512x512 128x512", nvfp4="3072x512 1536x512 512x1536")
    groups["attention"]["weights"]["num_bits"] = 2
    assert "int2 with a scale per 128 is not supported" in skipped(source)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_checkpoint_in_fp16_gets_kernels_for_that_too(key, tmp_path):
    def kernels(stored, **options):
        (tmp_path / "config.json").write_text(json.dumps(llama({"quant_method": "awq"}, **{key: stored}).config))
        return nk.prewarm(tmp_path, gpu="a100", ops="linear", dry_run=True, **options).kernels

    assert kernels("float16") == kernels("bfloat16", dtype=["bf16", "fp16"]) > kernels("bfloat16")
    assert kernels("float16", dtype="bf16") == kernels("bfloat16")


@pytest.mark.parametrize(
    ("model_type", "excluded", "tower"),
    [("kimi_k25", "vision_tower*", None), ("llava", "model.vision_tower*", None), ("kimi_k25", "none", "vision_tower")],
)
def test_a_vision_tower_is_excluded_by_its_own_name(model_type, excluded, tower):
    quantisation = {"quant_algo": "FP8", "ignore": [excluded]}
    config = {"model_type": model_type, "text_config": LLAMA, "vision_config": {}, "quantization_config": quantisation}
    assert list(list_layers(Source(config, {}), [1]).skipped.values()) == ([{f"{tower}.*"}] if tower else [])


def test_a_scheme_inside_the_text_config_leaves_the_vision_tower_alone():
    text = llama({"quant_algo": "FP8"}).config
    assert shapes(Source({"model_type": "kimi_k25", "text_config": text, "vision_config": {}}, {}))


def test_deepseek_v4_flash_on_two_ranks():
    source = Source(DEEPSEEK_V4, {})
    attention, shared = "1536x4096 1024x4096 512x4096 16384x1024 4096x4096 8192x1024", "2048x4096 4096x1024"
    assert shapes(source, 2) == expect(fp8_block=f"{attention} {shared}")
    assert list(list_layers(source, [2]).experts) == [Experts(256, 4096, 1024, "mxfp4", "mxfp4", "swiglu", 10.0)]


def test_a_tied_head_is_quantised_only_by_name_and_a_vocabulary_is_padded():
    assert "fp8 1024x512" not in shapes(llama({"quant_algo": "FP8"}, tie_word_embeddings=True))
    source = llama(mixed({"lm_head": "FP8"}), tie_word_embeddings=True, vocab_size=1001)
    assert (shapes(source), shapes(source, 2)) == (expect(fp8="1001x512 1024x512"), expect(fp8="512x512"))


@pytest.mark.parametrize("width", [32, 64, 96, 192, 256, 672])
def test_block_fp8_shards_are_listed_in_the_variant_that_packing_finds(width):
    listed = shapes(llama({"quant_algo": "FP8_PB_WO"}, intermediate_size=4 * width), 4)
    up, down = (
        nk.cut_shard(nk.quantize(torch.randn(size), "fp8_block"), "fp8_block", dim=dim, rank=1, ranks=4)
        for dim, size in enumerate([(4 * width, 512), (512, 4 * width)])
    )
    for shard in (up, down, nk.fuse_shards([up, up], "fp8_block")):
        w = nk.pack_weight(*shard, "fp8_block")
        assert f"{w._format} {w.shape[0]}x{w.shape[1]}" in listed


def test_no_quantised_layer_is_left_out_silently(tmp_path):
    assert "NVFP4_AWQ is not supported" in skipped(llama(mixed({"lm_head": "NVFP4_AWQ"})))
    assert "model.adapter: no such layer" in skipped(llama(mixed({"model.adapter": "FP8"})))
    assert "vision tower" in skipped(llama({"quant_algo": "FP8"}, vision_config={}))
    assert "down_proj: at tp=4, K = 232 cuts a nvfp4 scale block" in skipped(
        llama({"quant_algo": "NVFP4"}, intermediate_size=928), 4
    )
    assert "K = 48 cuts a fp8_block scale block of 32" in skipped(
        llama({"quant_algo": "FP8_PB_WO"}, intermediate_size=192), 4
    )
    assert "4 heads do not divide among 8 ranks" in skipped(llama({"quant_algo": "FP8"}), 8)
    (tmp_path / "config.json").write_text(json.dumps(llama(mixed({"model.adapter": "FP8"})).config))
    with pytest.warns(RuntimeWarning, match="no kernel for model.adapter"):
        assert nk.prewarm(tmp_path, gpu="h100", dry_run=True).skipped


def test_headers_add_what_the_family_does_not_know(tmp_path):
    shutil.copytree(GOLDEN / "tiny_llama_fp8", tmp_path, dirs_exist_ok=True)
    extra = {
        "tower.proj.weight": torch.zeros(48, 32).to(torch.float8_e4m3fn),
        "tower.proj.weight_scale": torch.ones(48),
    }
    save_file(extra, tmp_path / "tower.safetensors")
    assert shapes(tmp_path) == shapes(GOLDEN / "tiny_llama_fp8") | {"fp8 48x32"}
    assert "tower.proj: how an engine cuts it is unknown" in skipped(find_source(tmp_path), 2)


def test_headers_correct_a_config_and_unreadable_ones_leave_it_alone(tmp_path):
    shutil.copytree(GOLDEN / "tiny_llama_mixed", tmp_path, dirs_exist_ok=True)
    config, expected = json.loads((tmp_path / "config.json").read_text()), shapes(tmp_path)
    assert expected <= shapes(Source(config | {"intermediate_size": 512}, {}, tmp_path))
    config["quantization_config"]["quantized_layers"]["model.adapter"] = {"quant_algo": "FP8"}
    assert "model.adapter" in skipped(Source(config, {}, tmp_path))
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert shapes(tmp_path) == expected


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        (Source(LLAMA, {}), nk.UnsupportedError, "give --format"),
        (llama({"quant_algo": "W4A8_NVFP4_FP8"}), nk.UnsupportedError, "W4A8_NVFP4_FP8 is not supported"),
        (llama({"quant_algo": "NVFP4", "group_size": 32}), nk.UnsupportedError, "group_size 32"),
        (llama({"quant_algo": "NVFP4", "weight_scale_encoding": "rle"}), nk.UnsupportedError, "weight_scale_encoding"),
        (llama({"quant_method": "hqq"}), nk.UnsupportedError, "quant_method hqq"),
        (llama({"quant_method": "fp8", "weight_block_size": [1, 128]}), nk.UnsupportedError, "weight_block_size"),
        (llama({"quant_algo": "FP8"}, model_type="unheard"), nk.UnsupportedError, "'unheard'.*safetensors"),
        (llama({"quant_algo": "FP8"}, hidden_size=None), ValueError, "no hidden_size"),
        (llama({"quant_algo": "FP8"}, num_hidden_layers=10**9), ValueError, "num_hidden_layers must be"),
        (
            Source(llama({"quant_algo": "FP8"}).config, {"quantization": {"quant_algo": "NVFP4"}}),
            ValueError,
            "disagree",
        ),
    ],
)
def test_what_is_unsupported_is_named(source, error, cause):
    with pytest.raises(error, match=cause):
        list_layers(source, [1])


def test_a_hub_id_fetches_only_config_files(monkeypatch):
    import huggingface_hub

    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda repo, name: asked.append(name) or GOLDEN / "tiny_llama_mixed" / name
    )
    assert shapes("someone/tiny") == shapes(GOLDEN / "tiny_llama_mixed")
    assert asked == ["config.json", "hf_quant_config.json"]


def test_an_unreachable_quant_config_is_not_taken_for_an_absent_one(monkeypatch, tmp_path):
    import huggingface_hub

    def download(repo, name):
        if name != "config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
        (tmp_path / name).write_text(json.dumps(LLAMA))
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(nk.KernelError, match="no connection"):
        shapes("someone/tiny")
    assert shapes("someone/tiny", format="fp8")


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


CONFIGS = [PRESETS["nemotron-3-super"] | {"n_routed_experts": 4}, PRESETS["qwen3.8-27b"] | {"num_hidden_layers": 4}]
CONFIGS += [json.loads((GOLDEN / "tiny_llama_mixed" / "config.json").read_text())]
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=400)
@given(st.data(), st.sampled_from(CONFIGS), JUNK)
def test_a_config_with_any_field_replaced_is_read_or_refused_clearly(data, config, junk):
    holder = config = copy.deepcopy(config)
    *parents, last = data.draw(st.sampled_from(list(places(config))[1:]))
    for key in parents:
        holder = holder[key]
    holder[last] = junk
    try:
        listing = list_layers(Source(config, {}), [2])
        add_attention(listing, Source(config, {}), [1, 2])
    except (ValueError, nk.UnsupportedError) as error:
        assert len(str(error)) > 20
    else:
        assert all(layer.n > 0 and layer.k % 16 == 0 for layer in listing.layers) and (
            listing.layers or listing.skipped
        )
