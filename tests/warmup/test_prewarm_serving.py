"""What prewarm builds is what serving asks for."""

import json
from dataclasses import replace
from itertools import product

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.integrations.transformers import quantize_model
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.attention import op as attention_op
from nvrtc_kernels.ops.attention.plan import programs
from nvrtc_kernels.ops.attention.problem import AttentionProblem, MergeProblem
from nvrtc_kernels.ops.linear import op as linear_op
from nvrtc_kernels.ops.moe import op as moe_op
from nvrtc_kernels.ops.registry import OPS
from nvrtc_kernels.quant.formats import dtype_name
from tests.support import serving
from tests.support.oracle import pack
from tests.support.paths import GOLDEN
from tests.support.processes import run
from tests.support.twins import edited, tiny

BF16 = torch.bfloat16


@pytest.fixture
def planned(monkeypatch):
    """Prewarms, and returns the problems whose kernels that would build."""

    def prewarm(model, **options):
        problems = set()
        with monkeypatch.context() as patch:
            for name, op in OPS.items():
                patch.setitem(OPS, name, replace(op, programs=lambda problem, _: problems.add(problem) or []))
            assert not nk.prewarm(model, **{"gpu": "h100", "dtype": "bf16"} | options).skipped
        return problems

    return prewarm


@pytest.fixture
def asked(monkeypatch):
    """The problems of the calls that the CPU serves."""
    problems = set()

    def spy(module, name, problem_of):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: problems.add(problem_of(*args)) or function(*args))

    describe = attention_op.describe
    spy(attention_op, "describe", lambda *args: describe(*args)[0])
    spy(moe_op, "moe_reference", lambda problem, *_: problem)
    spy(nk, "merge_state", lambda out, *_: MergeProblem(out.shape[-1], dtype_name(out.dtype)))
    spy(linear_op, "wants_fp8", lambda problem, _: problem)
    return problems


def kinds(problems):
    return {type(problem).__name__.removesuffix("Problem") for problem in problems}


@pytest.mark.parametrize("name", sorted(folder.name for folder in GOLDEN.glob("tiny_*")))
def test_a_checkpoint_in_transformers(name, planned, asked, tmp_path):
    serving.generate(GOLDEN / name, "cpu", BF16)
    assert kinds(asked) == {"Linear", "Attention", *(["Moe"] if "moe" in name or "nemotron" in name else [])}
    assert asked <= planned(GOLDEN / name)
    with edited(name, tmp_path / "configs"):
        pass
    (tmp_path / "configs" / "model.safetensors").unlink()  # as from the Hub
    assert asked <= planned(tmp_path / "configs")


@pytest.mark.parametrize("format", ["int4", "int4_g32_zp", "int8_row"])
@pytest.mark.parametrize("scales", [torch.float16, BF16], ids=str)
def test_integer_layers_ask_for_what_their_format_prewarms(format, scales, planned, asked):
    """The model's K are 128 and 256, so one layer's group of 128 is its whole row."""
    for n, k in ((256, 128), (128, 256)):
        w = pack(nk.quantize(torch.randn(n, k, dtype=scales), format), format[:4])
        nk.linear(torch.randn(1, k, dtype=BF16), w)
    assert len(asked) == 2 and asked <= planned(GOLDEN / "tiny_llama_nvfp4", format=format)


@pytest.mark.parametrize("tp", [2, 4])
def test_block_fp8_shards_that_end_inside_a_block_ask_for_what_is_prewarmed(tp, planned, asked, tmp_path):
    """Ranks get widths of 192 and 96."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "llama", "vocab_size": 512}))
    gate, down = (nk.quantize(torch.randn(shape), "fp8_block") for shape in ((384, 256), (256, 384)))
    gate, down = (nk.cut_shard(whole, "fp8_block", dim=dim, rank=1, ranks=tp) for dim, whole in enumerate((gate, down)))
    for shard in (gate, nk.fuse_shards([gate, gate], "fp8_block"), down):
        w = nk.pack_weight(*shard, "fp8_block", input_format="fp8")
        nk.linear(torch.randn(1, w.shape[1], dtype=BF16), w)
    assert len(asked) == 3 and all(problem.format != "fp8_block" for problem in asked)
    assert asked <= planned(tmp_path, tp=tp, format="fp8_block", input_format="fp8")


def test_fp8_activations_are_built_where_the_plugins_choose_them_or_on_request(planned):
    def with_fp8(**options):
        problems = planned(GOLDEN / "tiny_qwen3_moe_mixed", ops=["linear", "moe"], **options)
        assert all(each.plain in problems for each in problems)
        return {getattr(each, "format", "experts") for each in problems if each.input_format}

    assert "fp8" in with_fp8() and "nvfp4" not in with_fp8() and not with_fp8(gpu="l40s")
    assert with_fp8(gpu="l40s", input_format="fp8", format="nvfp4") == {"nvfp4", "experts"}
    report = nk.prewarm("llama-3.1-8b", "h100", format="int8", input_format="fp8", ops="linear", dry_run=True)
    assert report.notes == ["int8_g128 weights take no FP8 activations, so they get only their 16-bit kernels"]
    with pytest.raises(ValueError, match='input_format must be "fp8" or None'):
        planned("llama-3.1-8b", input_format="fp4")


@pytest.mark.parametrize(
    ("model_type", "values"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("gemma2", {"sliding_window": 8}),
        ("gpt_neox", {}),
        (
            "deepseek_v3",
            {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 0}
            | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families_with_batch_invariance(model_type, values, planned, asked, tmp_path):
    model = quantize_model(tiny(model_type, **values), "mxfp4")
    if model_type == "gpt_neox":
        del model.config.num_key_value_heads  # it has no such field
    model.save_pretrained(tmp_path)
    serving.generate(tmp_path, "cpu", torch.float16, batch_invariant=True)
    assert {"Linear", "Attention"} <= kinds(asked)
    assert asked <= planned(tmp_path, dtype="fp16", batch_invariant=True)
    assert not asked & planned(tmp_path)


@pytest.mark.parametrize("ver", [3, 4])
def test_an_engines_attention(ver, planned, asked, tmp_path):
    """The heads of one rank are the models' published ones."""

    def check(model, **options):
        assert kinds(asked) == {"Attention", "Merge"} and asked <= planned(model, ops="attention", **options)
        asked.clear()

    def engine(heads, **options):
        return serving.Engine("cpu", BF16, heads, ver=ver, **options)

    engine(16).latent()
    check("deepseek-v3", tp=8)
    engine(16, page_size=64, fp8=True).latent()
    check("deepseek-v3", tp=8, page_size=64, kv_dtype=torch.float8_e4m3fn)
    engine(3, page_size=16).ordinary(1, 256)
    check("qwen3.8-27b", tp=8, page_size=[16, 32])
    engine(8, fp8=True).ordinary(1, 128)
    check("nemotron-3-super", tp=4)

    sizes = {"hidden_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "gpt_oss", "sliding_window": 128}))
    engine(32).ordinary(4, 64, sinks=True, window_size=(127, 0))
    check(tmp_path, tp=2)
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "gemma2", "attn_logit_softcapping": 50.0}))
    engine(8).ordinary(1, 64, softcap=50.0)
    check(tmp_path, tp=8)


def test_what_picks_a_kernel_needs_its_option(planned):
    def caches(**options):
        problems = planned("llama-3.1-8b", ops="attention", **options)
        return {(each.page_size, each.fp8_kv) for each in problems if not isinstance(each, MergeProblem)}

    assert caches() == {(0, False), *product((1, 16, 64), (False, True))}
    assert caches(page_size=1, kv_dtype="auto") == {(0, False), (1, False)}
    assert caches(page_size=16, kv_dtype="fp8") == {(0, False), (1, True), (16, True)}
    assert caches(page_size=0, kv_dtype=["bf16", "fp8"]) == {(0, False), (0, True), (1, False), (1, True)}
    assert kinds(planned("qwen3-30b-a3b", ops=["linear", "moe"])) == {"Linear", "Moe"}


@pytest.mark.parametrize("gpu", ["t4", "a100", "h100", "b200"])
def test_the_default_serves_every_page_size_that_vllm_may_choose(planned, gpu):
    """Its default is 64, and a hybrid model's follows from the size of its recurrent state."""
    target = gpu_target(gpu)
    problems = planned("qwen3.8-27b", gpu=gpu, ops="attention", dtype="fp16")
    problems = [problem for problem in problems if isinstance(problem, AttentionProblem)]
    built = {render(program) for problem in problems for program in programs(problem, target)}
    for page_size, fp8 in product((32, 128, 784, 1600), (False, True)):
        asked = AttentionProblem(24, 4, 256, 256, "fp16", fp8, page_size, False, False, 4)
        assert {render(program) for program in programs(asked, target)} <= built


def test_experts_per_rank(planned):
    def experts(model, **options):
        problems = planned(model, ops="moe", **options)
        return {(p.experts, p.hidden, p.width, p.up_format, p.activation, p.batch_invariant) for p in problems}

    assert experts("nemotron-3-super", tp=4) == {(512, 1024, 672, "nvfp4", "relu2", False)}
    assert experts("nemotron-3-super", tp=4, expert_parallel=True) == {(128, 1024, 2688, "nvfp4", "relu2", False)}
    assert experts("deepseek-v3", tp=8, batch_invariant=True) == {
        (256, 7168, 256, "fp8_block", "swiglu", invariant) for invariant in (False, True)
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny_qwen3_moe_mixed", "tiny_nemotron_h_mixed"])
def test_a_model_prewarmed_without_a_gpu_compiles_nothing(name, dtype, empty_cache):
    card = torch.cuda.get_device_properties()  # prewarm itself follows NVRTC_KERNELS_ARCH
    arch, sms = f"sm_{card.major}{card.minor}", card.multi_processor_count
    options = f"arch={arch!r}, sms={sms}, dtype={str(dtype)!r}, batch_invariant=True, page_size=16"
    run(f"import nvrtc_kernels as nk; nk.prewarm({str(GOLDEN / name)!r}, {options})", CUDA_VISIBLE_DEVICES="")
    script = f"""
import torch
from tests.support import serving
for invariant in (False, True):
    serving.generate({str(GOLDEN / name)!r}, "cuda", {dtype}, invariant)
serving.Engine("cuda", {dtype}, 2, page_size=16, fp8={"qwen" in name}).ordinary(1, 64)
torch.cuda.synchronize()
print(stats().compiles, stats().disk_hits)
"""
    compiles, hits = map(int, run(script, NVRTC_KERNELS_JIT="0").split())
    assert compiles == 0 and hits > 20
