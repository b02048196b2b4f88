"""The experts' plans, and that each architecture's assembler accepts them."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.request import Request
from nvrtc_kernels.jit.target import SHARED_BYTES, Target, gpu_target
from nvrtc_kernels.jit.upkeep import resources
from nvrtc_kernels.ops.hardware import register_budget
from nvrtc_kernels.ops.moe.plan import (
    MAX_TOKENS,
    MAX_TOP_K,
    all_plans,
    choose_plan,
    programs,
    tokens_per_pass,
    wants_fp8,
)
from nvrtc_kernels.ops.moe.problem import MoeProblem
from tests.ops.linear.test_plans import FAMILIES, targets
from tests.support.oracle import FORMATS, k_for
from tests.support.pairwise import EVERY_PAIR

sizes = (st.integers(1, 8) | st.integers(1, 600)).map(lambda blocks: 32 * blocks)
formats = st.sampled_from(FORMATS)
problems = st.builds(
    lambda experts, hidden, width, up, down, *rest: MoeProblem(
        experts, k_for(up, hidden), k_for(down, width), up, down, *rest
    ),
    st.integers(1, 4096),
    sizes,
    sizes,
    formats,
    formats,
    st.sampled_from(["swiglu", "relu2"]),
    st.just("fp16"),
    st.booleans(),
)
token_counts = st.integers(1, 64) | st.integers(1, 10_000) | st.integers(1, MAX_TOKENS)
top_ks = st.integers(1, 32) | st.integers(1, MAX_TOP_K)


@given(problems, targets, token_counts, top_ks)
def test_every_call_gets_kernels_that_prewarm_builds(problem, target, tokens, top_k):
    built = programs(problem, target)
    plan = choose_plan(problem, target, tokens_per_pass(problem, tokens, top_k), top_k)
    assert all(program in built for program in plan.programs(problem, target)) and len(built) <= 13
    assert all(program.shared_bytes <= target.shared_bytes and program.threads <= 1024 for program in built)
    assert plan.up.tokens == plan.down.tokens or (plan.sums_in_gemm and not plan.sorts)


@given(problems.filter(lambda p: p.up.spec.takes_fp8 and p.down.spec.takes_fp8), targets, token_counts, top_ks)
def test_prewarm_covers_fp8_activations_whether_or_not_their_gate_opens(plain, target, tokens, top_k):
    problem = replace(plain, input_format="fp8")
    built, tokens = programs(problem, target), tokens_per_pass(problem, tokens, top_k)
    for served in {plain, problem if wants_fp8(problem, tokens, top_k) and target.has.fp8_mma else plain}:
        assert all(each in built for each in choose_plan(served, target, tokens, top_k).programs(problem, target))
    assert all(program.shared_bytes <= target.shared_bytes and program.threads <= 1024 for program in built)


@given(problems, targets)
def test_batch_invariant_calls_share_one_split_of_k(problem, target):
    plans = all_plans(replace(problem, batch_invariant=True), target)
    assert len({(plan.up.warps, plan.down.warps) for plan in plans}) == 1


@given(problems, token_counts, top_ks)
def test_the_kernels_division_by_top_k_is_exact_within_a_pass(problem, tokens, top_k):
    last_token = tokens_per_pass(problem, tokens, top_k) - 1
    for route in (last_token * top_k, last_token * top_k + top_k - 1):
        assert route * -(-(2**31) // top_k) >> 31 == last_token


@given(st.lists(st.integers(0, 500), min_size=1, max_size=40).filter(any), st.integers(1, 4))
def test_the_workspace_has_room_for_every_group(counts, which):
    plan = all_plans(MoeProblem(len(counts), 64, 64, "nvfp4", "nvfp4"), gpu_target("h100"))[which]
    assert sum(-(-count // plan.tokens) for count in counts) <= plan.most_groups(len(counts), sum(counts))


def test_what_no_kernel_serves_is_refused_by_name():
    good = MoeProblem(8, 64, 64, "nvfp4", "mxfp4")
    assert MoeProblem(**json.loads(Request("moe", good, gpu_target("t4")).to_json())["problem"]) == good
    for change, error, cause in [
        ({"experts": 4097}, ValueError, "from 1 to 4096 experts"),
        ({"experts": "8"}, TypeError, "must be an integer"),
        ({"width": 48}, ValueError, "multiple of 32"),
        ({"activation": ["swiglu"]}, ValueError, "activation must be one of"),
        ({"up_format": "int3"}, ValueError, "unknown format"),
    ]:
        with pytest.raises(error, match=cause):
            replace(good, **change)
    with pytest.raises(nk.UnsupportedError, match="use fp16"):
        programs(good, gpu_target("t4"))
    with pytest.raises(ValueError, match="the limit is"):
        tokens_per_pass(good, MAX_TOKENS + 1, 1)


# Each architecture's real layer, if it gets one, and the two formats of its ragged one.
SAMPLE = {
    "sm_75": ("nvfp4", "int4_g64_zp", "mxfp4"),
    "sm_80": ("int4_g128_zp", "fp8_block", "mxfp8"),
    "sm_89": (None, "mxfp4", "int8_g128_f32"),
    "sm_90a": ("int4_g32", "mxfp8", "fp8_block"),
    "sm_100a": (None, "fp8", "int8_row_zp"),
    "sm_120a": ("nvfp4", "int4_g32_zp_f32", "fp8"),
}
BUILDS = [(arch, *formats) for arch, (real, *ragged) in SAMPLE.items() for formats in ([real], ragged) if all(formats)]
if EVERY_PAIR:
    BUILDS = [(arch, *[format] * count) for arch in FAMILIES for format in FORMATS for count in (1, 2)]


@pytest.mark.parametrize("build", BUILDS, ids="-".join)
def test_default_plans_build_without_spills(build):
    """The decoders are those of the linear kernels, whose tests build every format."""
    arch, up, *down = build
    target = Target(arch, FAMILIES[arch], SHARED_BYTES[arch])
    problem = MoeProblem(128, 2048, 768, up, up, "swiglu", "fp16" if arch == "sm_75" else "bf16")
    if down:
        problem = MoeProblem(512, k_for(up, 2720), k_for(*down, 672), up, *down, "relu2", "fp16")
    assert_build_well(programs(problem, target))


@pytest.mark.parametrize(
    ("arch", "format", "width"),
    [("sm_90a", "fp8_block", 768), ("sm_90a", "nvfp4", 672), ("sm_89", "fp8_block", 672), ("sm_120a", "fp8", 768)],
)
def test_plans_for_fp8_activations_build_without_spills(arch, format, width):
    problem = MoeProblem(128, 2048, width, format, format, input_format="fp8")
    target = Target(arch, FAMILIES[arch], SHARED_BYTES[arch])
    assert_build_well(choose_plan(problem, target, 4096, 8).programs(problem, target))


@pytest.mark.parametrize(("arch", "format"), [("sm_90a", "mxfp4"), ("sm_75", "mxfp4")])
def test_plans_with_biases_build_without_spills(arch, format):
    problem = MoeProblem(32, 2880, 2880, format, format, "swiglu_oai", "fp16", limit=7.0, has_bias=True)
    assert_build_well(programs(problem, Target(arch, FAMILIES[arch], SHARED_BYTES[arch])))


def assert_build_well(programs):
    for program in programs:
        built = Slot(program).obtain()[0]
        used = resources(built.metadata)
        assert built.image.startswith(b"\x7fELF") and used["spill_bytes"] == 0, program.params
        assert not re.search("warning|serialized", built.metadata.log), program.params
        if program.params.get("registers"):  # with fewer at launch, growing would wait for ever
            assert used["registers"] == register_budget(program.threads // 32)
