"""Blackwell's linear layers, experts and quantisers, once they may use TMA, clusters and PDL."""

import contextlib
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit import driver, gate, table, tables
from nvrtc_kernels.jit.launch import Kernel
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.jit.request import Request
from nvrtc_kernels.jit.target import SHARED_BYTES, Target, gpu_target
from nvrtc_kernels.ops.gemm import tma
from nvrtc_kernels.ops.gemm.plan import bucket_of
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear import op as linear_op
from nvrtc_kernels.ops.linear.plan import choose_tiling
from nvrtc_kernels.ops.linear.runner import Runner as LinearRunner
from nvrtc_kernels.ops.linear.space import LinearSpace
from nvrtc_kernels.ops.mm_fp4.problem import QuantizeProblem
from nvrtc_kernels.ops.moe import op as moe_op
from nvrtc_kernels.ops.moe.plan import Plan, choose_plan
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.moe.tilings import Tiled
from nvrtc_kernels.ops.registry import OPS
from nvrtc_kernels.ops.rowwise.plan import NormProblem
from nvrtc_kernels.tools.tuning.run import spaces_of
from nvrtc_kernels.warmup.spec import read_spec
from tests.command.test_command import command
from tests.ops.linear import test_on_host as linear_on_host
from tests.ops.linear.test_plans import problems as linear_problems
from tests.ops.mm_fp4.test_plans import built_well
from tests.ops.moe import test_on_host as moe_on_host
from tests.ops.moe.test_plans import problems as moe_problems
from tests.support.fp4_oracle import captured
from tests.support.hopper_harness import blackwell_gpu
from tests.support.oracle import assert_fp8_sums, poisoned, random_experts, random_routes, random_weight
from tests.support.paths import STORED
from tests.support.sass import disassemble
from tests.support.tuning import family, pretend_gpu, table_of

blackwells = st.sampled_from(["b200", "gb200", "b300", "rtx5090", "rtx-pro-6000", "gb10"]).map(gpu_target)
LAYER, RTX = LinearProblem(256, 4096, "nvfp4"), "NVIDIA GeForce RTX 5090"


@given(linear_problems, moe_problems, blackwells, st.integers(1, 5000))
def test_plans_fit_and_small_calls_share_a_split_of_k(layer, experts, plain, rows):
    opened = tma.variants(plain)[1]
    built = OPS["linear"].all_programs(layer, plain)
    assert all(choose_tiling(layer, each, bucket_of(rows)).program(layer, each) in built for each in (plain, opened))
    invariant = [choose_tiling(replace(layer, batch_invariant=True), opened, bucket_of(m)) for m in (1, 9, 32, rows)]
    assert len({(tiling.warps, tiling.cluster) for tiling in invariant}) == 1
    built += OPS["moe"].all_programs(experts, plain)
    assert all(program.shared_bytes <= plain.shared_bytes for program in built)


@pytest.mark.parametrize("gpu", ["h100", "b200", "rtx5090"])
def test_every_kernel_that_is_launched_with_pdl_waits(gpu):
    requests = read_spec((STORED / "spec-1-every-op.jsonl").read_text())
    problems = [(each.op, each.problem) for each in requests]
    problems += [("rms_norm", NormProblem(4096)), ("linear", LinearProblem(4096, 4096, "fp8", input_format="fp8"))]
    problems += [("moe", MoeProblem(8, 512, 256, "fp8_block", "fp8_block", input_format="fp8"))]
    early = [each for op, problem in problems for each in OPS[op].all_programs(problem, gpu_target(gpu)) if each.pdl]
    assert len({each.name for each in early}) >= 6
    assert [each.name for each in early if "pdl_wait();" not in render(each)] == []


@pytest.mark.parametrize(
    ("arch", "format"),
    list(zip(tma.GATE.archs, ("nvfp4", "fp8_block", "mxfp4", "int4_g128_zp", "fp8"), strict=True)),
)
def test_cubins_hold_the_copies_and_the_waits_and_spill_nothing(arch, format):
    target = tma.variants(Target(arch, 148, SHARED_BYTES[arch]))[1]
    problems = {
        "linear": LinearProblem(1024, 8192, format, input_format="fp8"),
        "moe": MoeProblem(64, 2048, 768, format, format, batch_invariant=True),
        "fp4_quantize": QuantizeProblem(672),
    }
    programs = [each for op, problem in problems.items() for each in OPS[op].programs(problem, target) if each.pdl]
    assert len({each.name for each in programs}) == 7 and any(each.params.get("cluster", 1) > 1 for each in programs)
    for program in programs:
        code = disassemble(built_well(program))
        assert "ACQBULK" in code and not re.search(r"\bCALL\.ABS", code)  # PDL's wait, and no help from the driver
        if program.name.endswith("skinny"):
            assert "UBLKCP" in code and "BPT.TRAP" in code and "LDGSTS" not in code


def test_the_rules_choices_match_fp64_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_UNVALIDATED", "tma")
    names = set()

    def note(source):
        names.update(re.findall(r"(\w+_skinny)\(const", source) if "mbarrier_arrive_expect_tx(this" in source else ())
        return source

    kernel = linear_on_host.build(tmp_path, "sm_120a", "nvfp4", "bf16", 41, 1040, None, edit=note, sms=8)
    linear_on_host.check(kernel, "nvfp4", "bf16", 41, 1040, 13)
    moe_on_host.check(tmp_path, "sm_100a", "fp8", "relu2", "fp16", 80, 48, 3, None, edit=note)
    plan = Plan(Tiled(64, 1, 2), Tiled(64, 1, 2))  # which start late, between kernels that start early
    moe_on_host.check(tmp_path, "sm_120a", "fp8", "relu2", "fp16", 80, 48, 9, plan)
    assert names == {"linear_skinny", "moe_skinny"}


@pytest.fixture
def served(monkeypatch, empty_cache):
    """Gives the kernels of a new process on an RTX 5090 that may not compile. They stop short of the driver."""
    pretend_gpu(monkeypatch, "rtx5090", RTX)
    monkeypatch.setattr(gate, "_announced", set())
    monkeypatch.setenv("NVRTC_KERNELS_JIT", "0")
    monkeypatch.setattr(driver, "primary_context", lambda index: 0)
    monkeypatch.setattr(Kernel, "_load", lambda kernel, image: image)

    def programs():
        tables._read_once.cache_clear()
        (runner := LinearRunner(LAYER, 0)).load_all()
        return [runner.resolve(rows).kernel.program for rows in (1, 16, 32)]

    return programs


def test_one_prewarm_serves_before_and_after_a_validation(served, monkeypatch, tmp_path):
    command("prewarm", "--shape", "256x4096", "--gpu", "rtx5090", "--ops", "linear")
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(spec := tmp_path / "used.jsonl"))
    with pytest.warns(RuntimeWarning, match="tma takes the portable path"):
        assert not any(program.pdl for program in served())
    tma.GATE.record(0, True)
    assert all(program.pdl for program in served())
    assert [request.target for request in read_spec(spec.read_text())] == [gpu_target("rtx5090")]


def test_a_table_holds_for_the_state_of_the_gate_in_which_it_was_made(served, tmp_path):
    plain, opened = tma.variants(gpu_target("rtx5090"))
    requests = [Request("linear", LAYER, plain)]
    assert spaces_of(requests, plain) == [LinearSpace(LAYER, plain)]
    tma.GATE.record(0, True)
    (space,) = spaces_of(requests, plain)
    assert space.target == opened != plain

    choices = family(space)
    (tmp_path / "table.json").write_bytes(table.encode(replace(table_of(RTX, (space, choices)), target=plain)))
    command("prewarm", "--shape", "256x4096", "--ops", "linear", "--table", tmp_path / "table.json")
    assert served() == [space.programs(choice)[0] for choice in choices.values()] and "stale" not in command("doctor")
    tma.GATE.record(0, False)
    with pytest.warns(RuntimeWarning) as said:
        assert not any(program.pdl for program in served())
    assert any("is stale" in str(each.message) for each in said)


def test_explain_follows_the_opt_in(monkeypatch):
    assert "cluster=1" in nk.explain_linear(256, 8192, gpu="b200").tiling
    monkeypatch.setenv("NVRTC_KERNELS_UNVALIDATED", "tma")
    plan = nk.explain_linear(256, 8192, gpu="b200")
    assert "cluster=1" not in plan.tiling and "never ran on this architecture; ran on Hopper" in plan.tested


@contextlib.contextmanager
def on_hopper_as(gpu):
    """Gives the programs that are launched."""
    target, launched, launch = gpu_target(gpu), [], Kernel.launch
    with blackwell_gpu(target.arch, target.sms), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "launch", lambda kernel, *rest: launched.append(kernel.program) or launch(kernel, *rest))
        try:
            linear_op.runner_of.cache_clear(), moe_op._runner.cache_clear()
            yield launched
        finally:
            linear_op.runner_of.cache_clear(), moe_op._runner.cache_clear()


CARDS = ["b200", "rtx-pro-6000", "gb10"]


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", CARDS)
@pytest.mark.parametrize(
    ("n", "k", "format"),
    [(14336, 4096, "nvfp4"), (1024, 8192, "fp8"), (4641, 4224, "int4_g128_zp"), (2104, 2080, "fp8_block")],
)
def test_linear_layers_match_fp64_on_hopper(gpu, n, k, format):
    stored, bias = random_weight(n, k, format, "cuda"), torch.randn(n, device="cuda")
    w, x = stored.pack(torch.bfloat16), torch.randn(200, k, dtype=torch.bfloat16, device="cuda")
    with on_hopper_as(gpu) as launched:
        whole = nk.linear(x, w, bias, batch_invariant=True)
        stored.check(whole, x, bias, batch_invariant=True)
        for m in (1, 13, 32):
            out = poisoned(m, n, dtype=x.dtype, device="cuda")
            graph, _ = captured(lambda m=m, out=out: nk.linear(x[:m], w, bias, out=out))
            out.fill_(torch.nan), graph.replay()
            assert torch.equal(out, whole[:m])
        assert all(program.pdl and program.target.has.tma for program in launched)
        assert_fp8_sums(nk.linear(x, stored.pack(x.dtype, input_format="fp8")), stored.linear_fp8(x))
        assert (launched[-2].name, launched[-2].pdl) == ("fp8_quantize", True)


EXPERTS, TOKENS = [("nvfp4", "swiglu"), ("fp8_block", "relu2"), ("mxfp4", "geglu")], (1, 9, 40, 200, 900)


def assert_every_expert_kernel(programs):
    assert {each.name for each in programs} == {"moe_route", "moe_skinny", "moe_summing", "moe_tiled", "moe_sum"}
    assert all(each.pdl != (each.name == "moe_tiled") for each in programs)


@pytest.mark.parametrize("gpu", CARDS)
@pytest.mark.parametrize(("format", "activation"), EXPERTS)
def test_the_token_counts_reach_every_expert_kernel(gpu, format, activation):
    problem, target = MoeProblem(16, 2048, 768, format, format, activation), tma.variants(gpu_target(gpu))[1]
    plans = [choose_plan(problem, target, tokens, 4) for tokens in TOKENS]
    assert_every_expert_kernel([program for plan in plans for program in plan.programs(problem, target)])


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", CARDS)
@pytest.mark.parametrize(("format", "activation"), EXPERTS)
def test_experts_match_fp64_on_hopper(gpu, format, activation):
    layer = random_experts(16, 2048, 768, format, activation, "cuda")
    packed = layer.pack(torch.bfloat16)
    with on_hopper_as(gpu) as launched:
        for tokens in TOKENS:
            x = torch.randn(tokens, 2048, dtype=torch.bfloat16, device="cuda")
            ids, weights = random_routes(tokens, 4, 16, "cuda", absent=0.1)
            out = poisoned(tokens, 2048, dtype=x.dtype, device="cuda")
            layer.check(nk.moe(x, *packed, ids, weights, out=out, **layer.options), x, ids, weights)
    assert_every_expert_kernel(launched)
