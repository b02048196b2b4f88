"""Attention's plans, and that each architecture's assembler accepts them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.target import GPUS, gpu_target
from nvrtc_kernels.jit.upkeep import resources
from nvrtc_kernels.ops.attention.operands import page_divisor
from nvrtc_kernels.ops.attention.plan import band_of, choose_tiling, merge_programs, plan, programs
from nvrtc_kernels.ops.attention.problem import AttentionProblem, MergeProblem
from nvrtc_kernels.ops.hardware import register_budget
from nvrtc_kernels.tools.bench.attention_cases import CASES
from tests.command.test_command import command
from tests.support.pairwise import EVERY_PAIR
from tests.support.sass import miscompiled_copies

SPARSE_FP8 = {"sparse": True, "scaled_v": True}
LAYERS = {
    "llama": {"heads": 32, "kv_heads": 8, "head_dim": 128, "value_dim": 128, "page_size": 16},
    "deepseek": {"heads": 16, "kv_heads": 16, "head_dim": 192, "value_dim": 128},
    "absorbed": {"heads": 16, "kv_heads": 1, "head_dim": 64, "value_dim": 512, "page_size": 1, "absorbed": True},
    "qwen": {"heads": 24, "kv_heads": 4, "head_dim": 256, "value_dim": 256, "page_size": 1, "fp8_kv": True},
    "gpt-oss": {"heads": 64, "kv_heads": 8, "head_dim": 64, "value_dim": 64, "page_size": 64, "ver": 3},
    "fp8 queries": {"heads": 32, "kv_heads": 8, "head_dim": 128, "value_dim": 128, "fp8_kv": True, "fp8_q": True},
    "sparse": {"heads": 64, "kv_heads": 1, "head_dim": 64, "value_dim": 512, "absorbed": True} | SPARSE_FP8,
    "gemma": {"heads": 32, "kv_heads": 4, "head_dim": 512, "value_dim": 512, "page_size": 16},
}


@st.composite
def problems(draw):
    kv_heads, fp8, absorbed = draw(st.integers(1, 16)), draw(st.booleans()), draw(st.booleans())
    step = 16 if fp8 else 8
    dims = [step * draw(st.integers(1, most // step)) for most in ((64, 512) if absorbed else (256, 256))]
    heads, page_size = kv_heads * draw(st.integers(1, 128)), draw(st.integers(0, 300))
    return AttentionProblem(heads, kv_heads, *dims, "fp16", fp8, page_size, absorbed=absorbed)


@given(problems(), st.sampled_from(list(GPUS)), st.integers(1, 500), st.integers(1, 9000), st.integers(0, 10**6))
def test_every_call_gets_one_of_a_few_kernels_that_prewarm_builds(problem, gpu, batch, longest, keys):
    target = gpu_target(gpu)
    built, kernels = programs(problem, target), plan(problem, target)
    bands = (band_of(problem, target, batch, batch * longest, longest, keys, split, True) for split in (True, False))
    any_split, no_split = (choose_tiling(problem, target, band, {}) for band in bands)
    assert any_split in kernels.tilings() and no_split == kernels.prefill
    assert len(built) <= 8 and all(program.shared_bytes <= target.shared_bytes for program in built)


@pytest.mark.parametrize(
    ("gpu", "layer"),
    [("h100", layer) for layer in LAYERS]
    + [("t4", layer) for layer in LAYERS if layer in ("llama", "deepseek", "absorbed", "qwen", "gpt-oss" * EVERY_PAIR)]
    + [("rtx3090", "gemma"), ("rtx3090", "sparse"), ("a100", "sparse")]
    + [("a100", "llama"), ("a100", "qwen"), ("l40s", "absorbed"), ("b200", "deepseek"), ("rtx5090", "gpt-oss")],
)
def test_plans_build_well(gpu, layer):
    target, problem = gpu_target(gpu), AttentionProblem(**LAYERS[layer], dtype="fp16" if gpu == "t4" else "bf16")
    for program in programs(problem, target) + merge_programs(MergeProblem(problem.value_dim, problem.dtype), target):
        entry = Slot(program).obtain()[0]
        built = entry.metadata
        used = resources(built)
        # A few words may spill, and more in the warp that finds a producer's tiles. An array would be far more.
        most_spilled = 256 if program.name in ("attention_mma", "attention_combine") else 512
        assert used["spill_bytes"] <= most_spilled and not re.search("warning|serialized", built.log), program.params
        if program.params.get("read_once") and target.capability >= 90:
            assert not miscompiled_copies(entry.image)
        if program.name in ("attention_wgmma", "attention_latent"):  # with fewer at launch, growing would wait for ever
            assert used["registers"] == register_budget(program.threads // 32)


def test_explain_says_which_kernel_or_why_none():
    kernels = [
        nk.explain_attention(32, 8, 128, queries=n, gpu=gpu).kernel for gpu in ("h100", "b200") for n in (1, 999)
    ]
    assert kernels == ["attention_mma", "attention_wgmma", "attention_mma", "attention_mma"]
    assert "never ran" in nk.explain_attention(32, 8, 128, gpu="a100").tested
    for call, reason in [
        (nk.explain_attention(32, 8, 128, gpu="t4"), "use fp16"),
        (nk.explain_attention(32, 8, 520, gpu="h100"), "from 8 to 512"),
        (nk.explain_attention(32, 8, 512, dtype="fp16", gpu="t4"), "does not fit the shared memory"),
        (nk.explain_attention(32, 8, 72, fp8_kv=True, gpu="h100"), "multiple of 16"),
    ]:
        assert not call and reason in call.reason


def test_bench_refuses_flags_of_other_ops():
    assert "--shape does not apply" in command("bench", "--op", "attention", "--shape", "64x64", status=2)
    assert "prefill, long-prefill, decode" in command("bench", "--op", "attention", "--case", "x", status=2)


@pytest.mark.gpu
def test_bench_checks_and_times_every_contender(dtype):
    from nvrtc_kernels.quant.formats import dtype_name
    from nvrtc_kernels.tools.bench.attention import measure

    cell = measure(CASES["decode"][-1], dtype_name(dtype))
    assert {"ours", "floor", "ours, pages of 1"} <= set(cell.us) and min(cell.us.values()) > 0
    assert 0 < cell.errors["ours"] < 5e-3


@given(st.integers(1, 200) | st.integers(1, 2**25), st.integers(0, 2**30 - 1))
def test_the_kernels_division_by_a_page_size_is_exact(sixteens, near):
    page_size, reciprocal, shift = page_divisor(16 * sixteens)
    start = near - near % page_size
    for key in (near, start, max(start - 1, 0)):
        assert reciprocal < 2**32 and key * reciprocal >> 32 + shift == key // page_size
