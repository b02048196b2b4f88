"""The four-bit plans: what they build, what prewarm and bench make of them, and SM120's machine code."""

import json
import re
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import nvrtc_kernels as nk
from cache_tool.main import app
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.request import Request
from nvrtc_kernels.jit.target import GPUS, SHARED_BYTES, Target, gpu_target
from nvrtc_kernels.jit.upkeep import resources
from nvrtc_kernels.ops.gemm.plan import MAX_ROWS
from nvrtc_kernels.ops.mm_fp4.plan import GATE, all_tilings, choose_tiling, programs, quantize_programs
from nvrtc_kernels.ops.mm_fp4.problem import MmFp4Problem, QuantizeProblem
from nvrtc_kernels.warmup.spec import read_spec
from tests.support.processes import run
from tests.support.sass import disassemble

sizes = st.tuples(st.integers(1, 300) | st.integers(1, 300_000), st.integers(1, 2000).map(lambda k: 16 * k))
targets = st.sampled_from(list(GPUS)).map(gpu_target)


@given(sizes, targets, st.integers(1, 5000) | st.integers(1, MAX_ROWS), st.booleans())
def test_every_call_gets_a_prewarmed_kernel_and_invariant_ones_share_a_split_of_k(size, target, rows, native):
    plain, invariant = MmFp4Problem(*size), MmFp4Problem(*size, batch_invariant=True)
    built, native = programs(plain, target), native and GATE.applies(target)
    assert all(program.shared_bytes <= target.shared_bytes for program in built)
    tilings = [choose_tiling(plain, target, m, native) for m in (rows, 1, 9, 32)]
    tilings.append(choose_tiling(invariant, target, rows, native))
    assert all(tiling.program(plain, target) in built for tiling in tilings)
    assert tilings[0].tokens >= min(rows, 32)
    assert len({(tiling.warpgroups, tiling.cluster, tiling.native) for tiling in tilings[1:]}) == 1


def built_well(program):
    built = Slot(program).obtain()[0]
    used = resources(built.metadata)
    assert used["spill_bytes"] == 0 and used["shared_bytes"] <= program.target.shared_bytes, program.params
    assert not re.search("warning|serialized|[1-9][0-9]* bytes stack frame", built.metadata.log)
    return built.image


@pytest.mark.parametrize(
    ("arch", "sms", "n", "k"),
    [
        ("sm_120a", 188, 34816, 5120),
        ("sm_120a", 188, 5120, 17408),
        ("sm_120a", 188, 248320, 5120),
        ("sm_121a", 48, 4641, 4112),
    ],
)
def test_sm120_cubins_hold_the_block_scaled_mma_and_bounded_waits(arch, sms, n, k):
    problem, target = MmFp4Problem(n, k), Target(arch, sms, 101_376)
    for tiling in all_tilings(problem, target, native=True):
        code = disassemble(built_well(tiling.program(problem, target)))
        assert code.count("OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X") >= min(tiling.tiles * tiling.tokens // 8, 64)
        assert "UTMALDG.2D" in code and "BPT.TRAP" in code and not re.search(r"\bHMMA|\bCALL\.ABS", code)


@pytest.mark.parametrize(
    ("arch", "sms", "n", "k"),
    [
        ("sm_75", 40, 4641, 4112),
        ("sm_80", 108, 34816, 5120),
        ("sm_90a", 132, 34816, 5120),
        ("sm_100a", 148, 4641, 4112),
        ("sm_120a", 188, 5120, 17408),
    ],
)
def test_portable_plans_build_without_spills(arch, sms, n, k):
    target = Target(arch, sms, SHARED_BYTES[arch])
    for program in programs(MmFp4Problem(n, k), target) + quantize_programs(QuantizeProblem(k), target):
        built_well(program)


def test_prewarm_builds_them_for_sm120_and_elsewhere_only_by_name():
    def shapes(gpu, ops=None):
        report = nk.prewarm("qwen3.8-27b", gpu, ops=ops, dry_run=True)
        return {(shape["n"], shape["k"]) for shape in report.shapes if shape["op"] == "mm_fp4"}

    qwen = {(34816, 5120), (17408, 5120), (5120, 17408), (248320, 5120)}
    assert shapes("rtx-pro-6000") == shapes("h100", "mm_fp4") == qwen
    assert not shapes("h100") and not shapes("rtx-pro-6000", "linear")
    assert "no linear layer is NVFP4" in nk.prewarm("llama-3.1-8b", "h100", format="fp8", ops="mm_fp4").notes[0]


def command(*words):
    result = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_prewarm_for_sm120_builds_both_paths_and_the_quantiser(empty_cache):
    command("prewarm", "--shape", "16x64", "--gpu", "rtx5090", "--ops", "mm_fp4")
    kernels = {path.name for path in empty_cache.glob("sm_120a/*")}
    assert kernels == {"fp4_quantize", "mm_fp4_native", "mm_fp4_tiled", "mm_fp4_skinny"}
    target = gpu_target("rtx5090")
    requests = [Request("mm_fp4", MmFp4Problem(16, 64), target), Request("fp4_quantize", QuantizeProblem(64), target)]
    spec = "".join(request.to_json() for request in requests)
    assert read_spec(spec) == requests and command("prewarm", "--spec", spec)["compiled"] == 0


def test_explain_names_the_kernel():
    calls = (("h100", 1), ("h100", 4096), ("t4", 4096), ("rtx5090", 1))
    kernels = [nk.explain_linear(4096, 4096, rows=m, gpu=gpu, input_scale=True).kernel for gpu, m in calls]
    assert kernels == ["mm_fp4_skinny", "mm_fp4_wgmma", "mm_fp4_skinny", "mm_fp4_skinny"]


@pytest.mark.gpu
def test_a_prewarmed_layer_compiles_nothing(empty_cache):
    command("prewarm", "--shape", "4096x672", "--ops", "mm_fp4", "--dtype", "fp16")
    script = """
from tests.support import oracle
import torch, nvrtc_kernels as nk
w = nk.pack_weight(*oracle.random_weight(4096, 672, "nvfp4", "cuda").tensors, dtype=torch.float16, input_scale=0.01)
for m in (1, 9, 17, 100, 5000):
    nk.linear(torch.randn(m, 672, dtype=torch.float16, device="cuda"), w)
torch.cuda.synchronize()
print(stats().compiles, stats().disk_hits)
"""
    compiles, hits = map(int, run(script, NVRTC_KERNELS_JIT="0").split())
    assert compiles == 0 and hits >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("supported", [True, False])
def test_bench_times_flashinfer_where_it_serves_the_gpu(supported, monkeypatch):
    """Our own function plays FlashInfer's."""

    def peer(*arguments, **options):
        return nk.mm_fp4(*arguments, **options)

    peer.is_compute_capability_supported = lambda capability: supported
    module = SimpleNamespace(mm_fp4=peer, autotune=torch.no_grad, __spec__=ModuleSpec("flashinfer", None))
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    (cell,) = command("bench", "--op", "mm_fp4", "--shape", "8192x4096", "--rows", "9")["cells"]
    assert set(cell["us"]) == {"ours", "floor", *["flashinfer"] * supported} and 0 < cell["errors"]["ours"] < 3e-3
