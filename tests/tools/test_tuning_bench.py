"""The tuner's checks, with the kernels' own source on the CPU. Only the clock is replaced."""

from dataclasses import replace

import pytest

from nvrtc_kernels.errors import KernelError
from nvrtc_kernels.jit import driver
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.attention.problem import AttentionProblem
from nvrtc_kernels.ops.attention.space import AttentionSpace
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.space import LinearSpace
from nvrtc_kernels.ops.linear.tilings import Tiled
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.moe.space import MoeSpace
from nvrtc_kernels.tools.bench import moe_contenders, timing
from nvrtc_kernels.tools.tuning import bench
from nvrtc_kernels.tools.tuning.bands import Sequences, bands_of
from tests.ops.attention.test_on_host import forget_kernels
from tests.support.host_harness import host_gpu
from tests.support.tuning import unusual

LAYER = LinearProblem(40, 256, "nvfp4")
CASES = {
    "linear": (LinearSpace, LAYER, "33 to 48 rows"),
    "experts": (MoeSpace, MoeProblem(4, 64, 64, "mxfp4", "fp8", "swiglu_oai", limit=1.0, has_bias=True), "one token"),
    "decode": (AttentionSpace, AttentionProblem(4, 2, 32, 32, "fp16", True, 16, softcap=True), "decode of 16 rows"),
    "latent prefill": (AttentionSpace, AttentionProblem(2, 1, 16, 64, absorbed=True), "prefill"),
}
SHORT = {"decode of 16 rows": Sequences((1, 1), (19, 45)), "prefill": Sequences((5, 21), (5, 21))}


@pytest.fixture
def on_cpu(monkeypatch):
    def run_last(calls, replays):
        calls[-1]()
        return 1.0

    monkeypatch.setattr(bench, "queued_us", run_last)
    monkeypatch.setattr(bench.Bench, "device", "cpu")
    for module in (timing, moe_contenders):
        monkeypatch.setattr(module, "ROTATED_BYTES", 1000)
    yield bench.Bench()
    forget_kernels()


def band_named(kind, problem, name):
    band = next(band for band in bands_of(kind(problem, driver.device_target(0)), 2) if band.name == name)
    return replace(band, calls=(SHORT.get(name, band.calls[0]),), rule=band.rule[:1])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_sound_candidate_passes(case, on_cpu, tmp_path):
    with host_gpu("sm_80", tmp_path):
        on_cpu.prepare(band := band_named(*case))
        assert on_cpu.measure(band.always(unusual(band.space, band.name))) == [1.0]


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("[copy_piece ^ copy_token % 8]", "[copy_piece ^ copy_token % 2]", "differs from the reference"),
        ("later < tokens", "later < tokens - 1", "differs from the rule's kernel"),
    ],
    ids=["in the rows that the reference has", "in the last row alone"],
)
def test_a_planted_fault_is_caught(right, wrong, fault, on_cpu, tmp_path):
    with host_gpu("sm_80", tmp_path):
        on_cpu.prepare(band := band_named(*CASES["linear"]))
    planted = host_gpu("sm_80", tmp_path, edit=lambda source: source.replace(right, wrong))
    with planted, pytest.raises(KernelError, match=fault):
        on_cpu.measure(band.always(Tiled(1, 48, 3, 1)))


def test_a_kernel_that_cannot_compile_or_would_wait_for_registers_never_runs(monkeypatch):
    space = LinearSpace(LAYER, gpu_target("h100"))
    moving = next(each for each in space.candidates("193 to 256 rows") if space.programs(each)[0].params["registers"])
    sound, broken = bench.Bench().build(space, [moving, replace(moving, tokens=4000)])
    assert not sound and "linear_wgmma" in broken
    monkeypatch.setattr(bench, "resources", lambda metadata: {"registers": 40})
    assert "wait for ever" in bench.Bench().build(space, [moving])[0]


@pytest.mark.parametrize(("band", "kernels"), [("decode of 16 rows", 2), ("split prefill", 1)])
def test_kernels_that_move_no_registers_or_have_a_fourth_warpgroup_build(band, kernels):
    space = AttentionSpace(AttentionProblem(2, 1, 64, 64, fp8_kv=True), gpu_target("h100"))
    (tuner := bench.Bench()).foresee(space, choices := space.candidates(band)[-1:])
    assert len(space.programs(choices[0])) == kernels and tuner.build(space, choices) == [""]
