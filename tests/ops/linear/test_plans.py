"""The rules' choices, and that each architecture's assembler accepts them."""

import re
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.target import GPUS, SHARED_BYTES, Target, gpu_target
from nvrtc_kernels.jit.upkeep import resources
from nvrtc_kernels.ops.gemm.fp8 import has_fp8, wants_fp8
from nvrtc_kernels.ops.gemm.plan import MAX_ROWS, bucket_of
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.hardware import register_budget
from nvrtc_kernels.ops.linear.plan import choose_tiling, programs
from nvrtc_kernels.quant.formats import get_format
from tests.support.oracle import FORMATS, integer_parts, k_for
from tests.support.pairwise import EVERY_PAIR, pairwise
from tests.support.sass import miscompiled_copies

FAMILIES = {"sm_75": 40, "sm_80": 108, "sm_89": 128, "sm_90a": 132, "sm_100a": 148, "sm_120a": 188}
problems = st.builds(
    lambda n, k, format: LinearProblem(n, k_for(format, 32 * k), format, "fp16"),
    st.integers(1, 300_000),
    st.integers(1, 1000),
    st.sampled_from(FORMATS),
)
targets = st.sampled_from(list(GPUS)).map(gpu_target)


@given(problems, targets, st.integers(1, 5000) | st.integers(1, MAX_ROWS), st.booleans())
def test_every_call_gets_one_of_a_few_kernels_that_prewarm_builds(problem, target, rows, invariant):
    built, asked = programs(problem, target), replace(problem, batch_invariant=invariant)
    assert choose_tiling(asked, target, bucket_of(rows)).program(problem, target) in built and len(built) <= 15
    assert all(program.shared_bytes <= target.shared_bytes for program in built)


@given(problems.filter(lambda problem: problem.spec.takes_fp8), targets, st.integers(1, 300) | st.integers(1, 5000))
def test_prewarm_covers_fp8_activations_whether_or_not_their_gate_opens(plain, target, rows):
    problem = replace(plain, input_format="fp8")
    built = programs(problem, target)
    for gate_is_open in (False, True):
        served = problem if wants_fp8(problem, rows) and has_fp8(target, gate_is_open) else plain
        assert choose_tiling(served, target, bucket_of(rows)).program(served, target) in built
    assert all(program.shared_bytes <= target.shared_bytes for program in built)


@given(problems, targets)
def test_batch_invariant_calls_share_one_split_of_k(problem, target):
    invariant = LinearProblem(problem.n, problem.k, problem.format, problem.dtype, True)
    tilings = [choose_tiling(invariant, target, bucket_of(rows)) for rows in (1, 9, 17, 33, 9999)]
    tilings += [choose_tiling(problem, target, bucket_of(rows)) for rows in (1, 9, 32)]
    assert len({(tiling.warps, tiling.cluster) for tiling in tilings}) == 1


def assert_builds_well(problem, target, step=1):
    """With a `step`, it builds only every so-manyth kernel. With FP8 activations, it leaves out the others."""
    plain = programs(problem.plain, target) if problem.input_format else []
    for program in [each for each in programs(problem, target) if each not in plain][:: 1 if EVERY_PAIR else step]:
        built = Slot(program).obtain()[0]
        used = resources(built.metadata)
        assert built.image.startswith(b"\x7fELF") and used["spill_bytes"] == 0, program.params
        assert "#include" not in built.metadata.source and not re.search("warning|serialized", built.metadata.log)
        if program.params.get("registers"):  # with fewer at launch, growing would wait for ever
            assert used["registers"] == register_budget(program.threads // 32)


@pytest.mark.parametrize(("format", "arch"), pairwise(FAMILIES))
def test_default_plans_build_without_spills(format, arch):
    """A real layer and a ragged one take turns. The integer variants share their decoder, so half their kernels do."""
    target = Target(arch, FAMILIES[arch], SHARED_BYTES[arch])
    real = LinearProblem(34816, 5120, format, "fp16" if arch == "sm_75" else "bf16")
    layers = real, LinearProblem(4641, k_for(format, 4128), format, "fp16")
    for layer in layers if EVERY_PAIR else [layers[(FORMATS.index(format) + list(FAMILIES).index(arch)) % 2]]:
        assert_builds_well(layer, target, 2 if integer_parts(format) else 1)


FP8_BUILDS = [
    *product(("fp8", "fp8_block", "fp8_block_32x32", "nvfp4", "int4_g128_zp"), ["sm_90a"]),
    *zip(("fp8_block", "mxfp4", "int4_g32_zp"), ("sm_89", "sm_100a", "sm_120a"), strict=True),
]
if EVERY_PAIR:
    FP8_BUILDS = list(product([name for name in FORMATS if get_format(name).takes_fp8], list(FAMILIES)[2:]))


@pytest.mark.parametrize(("format", "arch"), FP8_BUILDS)
def test_plans_for_fp8_activations_build_without_spills(format, arch):
    layer = LinearProblem(4641, k_for(format, 4128), format, input_format="fp8")
    assert_builds_well(layer, Target(arch, FAMILIES[arch], SHARED_BYTES[arch]), 2)


@pytest.mark.parametrize("arch", sorted(set(SHARED_BYTES) - set(FAMILIES)))
def test_the_other_architectures_build(arch):
    assert_builds_well(LinearProblem(672, 672, "nvfp4"), Target(arch, 48, SHARED_BYTES[arch]), 3)


@pytest.mark.parametrize("gpu", ["b200", "rtx5090"])
def test_ptxas_keeps_the_l2_policy_of_the_skinny_kernels_copies(gpu):
    problem, target = LinearProblem(1352, 672, "nvfp4"), gpu_target(gpu)
    program = choose_tiling(problem, target, 8).program(problem, target)
    assert not miscompiled_copies(Slot(program).obtain()[0].image)


def test_explain_says_which_kernel_or_why_none():
    kernels = {
        (gpu, m): nk.explain_linear(4096, 4096, rows=m, gpu=gpu).kernel for gpu in ("h100", "b200") for m in (1, 4096)
    }
    assert list(kernels.values()) == ["linear_skinny", "linear_wgmma", "linear_skinny", "linear_tiled"]
    assert "never ran" in nk.explain_linear(64, 64, gpu="rtx5090").tested
    for call, reason in [
        (nk.explain_linear(64, 64, gpu="t4"), "use fp16"),
        (nk.explain_linear(64, 72, gpu="h100"), "multiple of 16"),
        (nk.explain_linear(64, 64, rows=MAX_ROWS + 1, gpu="h100"), "the limit is"),
    ]:
        assert not call and reason in call.reason
