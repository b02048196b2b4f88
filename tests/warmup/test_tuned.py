"""Calls follow a tuning table, and prewarm, specs and bundles carry it to machines that never tuned."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.jit import driver, table, tables
from nvrtc_kernels.jit.launch import Kernel
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops import tuning
from nvrtc_kernels.ops.attention import runner as attention
from nvrtc_kernels.ops.attention.call import Inputs, make_options
from nvrtc_kernels.ops.attention.plan import DECODE
from nvrtc_kernels.ops.attention.problem import AttentionProblem
from nvrtc_kernels.ops.attention.space import AttentionSpace
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.runner import Runner as LinearRunner
from nvrtc_kernels.ops.linear.space import LinearSpace
from nvrtc_kernels.ops.moe.plan import all_plans
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.moe.runner import Runner as MoeRunner
from nvrtc_kernels.ops.moe.space import MoeSpace
from nvrtc_kernels.tools.tuning.bands import bands_of
from tests.command.test_command import command
from tests.ops.attention.test_on_host import forget_kernels
from tests.ops.attention.test_plans import problems as attention_problems
from tests.ops.linear.test_plans import problems as linear_problems
from tests.ops.linear.test_plans import targets
from tests.ops.moe.test_plans import problems as moe_problems
from tests.support.host_harness import host_gpu
from tests.support.oracle import poisoned, random_weight
from tests.support.tuning import family, pretend_gpu, table_of, unusual

pytestmark = pytest.mark.usefixtures("empty_cache")
GPU, A100, H100 = "NVIDIA A100-SXM4-80GB", gpu_target("a100"), gpu_target("h100")
LAYER = LinearSpace(LinearProblem(256, 512, "nvfp4"), A100)
CHOICES = family(LAYER) | {"49 to 64 rows": unusual(LAYER, "49 to 64 rows")}


@pytest.fixture
def unloaded(monkeypatch):
    """Kernels are planned but never loaded."""
    monkeypatch.setattr(Kernel, "__init__", lambda kernel, program, *_: setattr(kernel, "program", program))
    yield
    forget_kernels()


@pytest.fixture
def server(monkeypatch):
    """An A100 that may not compile. Its kernels come from the cache, and stop short of the driver."""
    pretend_gpu(monkeypatch, "a100", GPU)
    monkeypatch.setenv("NVRTC_KERNELS_JIT", "0")
    monkeypatch.setattr(driver, "primary_context", lambda index: 0)
    monkeypatch.setattr(Kernel, "_load", lambda kernel, image: image)

    def programs_served():
        tables._read_once.cache_clear()  # as in a new process
        (runner := LinearRunner(LAYER.problem, 0)).load_all()
        return [runner.resolve(rows).kernel.program for rows in (1, 16, 32, 64)]

    return programs_served


TUNED_PROGRAMS = [LAYER.programs(choice)[0] for choice in CHOICES.values()]


def test_a_bundle_made_from_a_table_without_a_gpu_serves_the_tuned_kernels(tmp_path, monkeypatch, request):
    other = LinearSpace(LinearProblem(64, 512, "fp8"), A100)
    (tmp_path / "a100.json").write_bytes(table.encode(table_of(GPU, (LAYER, CHOICES), (other, family(other)))))
    words = "prewarm", "--shape", "256x512", "--table", tmp_path / "a100.json", "--json"
    assert f"the tuning table of {GPU} has 1 of these layers" in command(*words, "--dry-run")["notes"]
    assert not tables.scan()[0]
    command(*words), command("export", tmp_path / "bundle")
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_DIR", str(tmp_path / "fleet"))
    command("import", tmp_path / "bundle")
    # The other layer's kernels were not built, so a server must not ask for them.
    assert [layer.problem["n"] for layer in tables.scan()[0][0].layers] == [256]
    served = request.getfixturevalue("server")
    assert served() == TUNED_PROGRAMS
    monkeypatch.setenv("NVRTC_KERNELS_TUNED", "0")
    assert all(program in LAYER.rule_programs() for program in served())


def test_a_miss_and_a_recording_both_give_a_spec_that_carries_the_table(server, tmp_path, monkeypatch):
    tables.store(table_of(GPU, (LAYER, CHOICES)))
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(tmp_path / "used.jsonl"))
    with pytest.raises(nk.CacheMissError) as miss:
        server()
    spec = shlex.split(str(miss.value).splitlines()[-1])[-1]
    assert (tmp_path / "used.jsonl").read_text() == f"{spec}\n" and json.loads(spec)["version"] == 2
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_DIR", str(tmp_path / "fleet"))
    command("prewarm", "--spec", spec)
    assert server() == TUNED_PROGRAMS
    assert "its table is for" in command("prewarm", "--spec", spec.replace('"sms":108', '"sms":54', 1), status=2)


def test_prewarm_covers_the_caches_tables_and_says_when_a_given_one_is_of_no_use(tmp_path, monkeypatch):
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)

    def kernels(gpu):
        return command("prewarm", "--shape", "256x512", "--gpu", gpu, "--dry-run", "--json")["kernels"]

    before = kernels("a100"), kernels("a10")
    path = tables.store(table_of(GPU, (LAYER, CHOICES)))
    assert (kernels("a100"), kernels("a10")) == (before[0] + 4, before[1])
    assert "has none of these layers" in nk.prewarm("llama-3.1-8b", ops="linear", table=path, dry_run=True).notes[0]
    assert "No such file" in command("prewarm", "--shape", "64x64", "--table", tmp_path / "absent", status=2)


def test_explain_and_doctor_say_which_source_decided(monkeypatch):
    layer = AttentionSpace(AttentionProblem(32, 8, 128, 128, page_size=16), A100)
    tables.store(table_of(GPU, (LAYER, CHOICES), (layer, {DECODE[16]: (decode := unusual(layer, DECODE[16]))})))
    tuned = f"the tuning table of {GPU}"
    found = [nk.explain_linear(256, 512, rows=rows, gpu="a100") for rows in (49, 48, 10**5)]
    found += [nk.explain_attention(32, 8, 128, page_size=48, num_splits=each, gpu="a100") for each in (0, 1)]
    assert [each.source for each in found] == [tuned, "the rule", "the rule", tuned, "the rule"]
    assert (found[0].tiling, found[3].tiling) == (repr(CHOICES["49 to 64 rows"]), repr(decode))
    pretend_gpu(monkeypatch, "a100", GPU)
    assert re.search(r"tilings come from tuned/nvidia-a100.*has 2 layers for NVIDIA A100", command("doctor"), re.DOTALL)
    monkeypatch.setenv("NVRTC_KERNELS_TUNED", "0")
    assert "tilings come from the rule" in command("doctor")


def with_choices(changed):
    """With the right digest, as a table that was edited with care would have."""
    return table_of(GPU, (LAYER, {band: choice for band, choice in changed.items() if choice})).layers[0]


SOUND = with_choices(CHOICES)
STALE = {
    "older kernels": (replace(SOUND, sources="0" * 32), "kernels have changed"),
    "CUDA as a tiling": (replace(SOUND, choices={"49 to 64 rows": "0; asm(trap)"}), "is no candidate"),
    "an unknown band": (replace(SOUND, choices={"50 rows": SOUND.choices["49 to 64 rows"]}), "is no candidate"),
    "another band's tiling": (with_choices(CHOICES | {"1 to 8 rows": CHOICES["9 to 16 rows"]}), "is no candidate"),
    "a band left to the rule": (with_choices(CHOICES | {"9 to 16 rows": None}), "one split of K"),
    "two splits": (with_choices(CHOICES | {"1 to 8 rows": bands_of(LAYER, 8)[0].rule[0]}), "one split of K"),
}


@pytest.mark.parametrize(("layer", "cause"), STALE.values(), ids=STALE)
def test_a_stale_layer_is_reported_and_ignored_whole(layer, cause):
    other = LinearSpace(LinearProblem(64, 512, "fp8"), A100)
    tables.store(table_of(GPU, (other, family(other))))
    tables.store(table.Table(GPU, A100, [layer]))
    with pytest.warns(RuntimeWarning, match=f"stale for linear nvfp4-bf16-256x512: .*{cause}"):
        assert {nk.explain_linear(256, 512, rows=rows, gpu="a100").source for rows in (1, 64)} == {"the rule"}
    assert nk.explain_linear(64, 512, "fp8", gpu="a100").source != "the rule"
    assert "1 of them stale" in command("doctor")
    spec = {"version": 1, "op": "linear", "problem": layer.problem, "target": vars(A100)}
    assert cause in command("prewarm", "--spec", json.dumps(spec), "--dry-run")


def test_a_change_to_a_kernels_source_makes_its_layers_stale(monkeypatch):
    tuned = table_of(GPU, (LAYER, CHOICES))
    assert tuning.look_up([LAYER], tuned).choices == CHOICES
    monkeypatch.setattr(
        "nvrtc_kernels.jit.cache.render", lambda each: render(each) + "//" * (each == TUNED_PROGRAMS[3])
    )
    assert not tuning.look_up([LAYER], tuned).choices


def test_each_ops_calls_get_their_bands_choice(unloaded, monkeypatch):
    pretend_gpu(monkeypatch, "h100", "H100")
    plain, fp8 = LinearSpace.of(LinearProblem(512, 1024, "fp8", input_format="fp8"), H100)
    few, many = MoeSpace.of(MoeProblem(16, 512, 256, "fp8", "fp8", input_format="fp8"), H100)
    heads = AttentionSpace(AttentionProblem(8, 2, 64, 64), H100)
    named = {fp8: "129 to 160 rows, FP8", few: "up to 12 routes per expert", many: "up to 80 routes per expert, FP8"}
    picks = {space: {band: unusual(space, band)} for space, band in (named | {heads: "prefill"}).items()}
    tables.store(table_of("H100", (plain, small := family(plain)), *picks.items()))

    def chosen(space):
        return space.programs(*picks[space].values())

    linear, invariant = (LinearRunner(replace(fp8.problem, batch_invariant=each), 0) for each in (False, True))
    assert [[linear.resolve(rows).kernel.program] == chosen(fp8) for rows in (128, 129, 160, 161)] == [0, 1, 1, 0]
    launches = linear.resolve(17), invariant.resolve(150), invariant.resolve(10**5)
    assert all([each.kernel.program] == plain.programs(small["17 to 32 rows"]) for each in launches)
    experts = MoeRunner(many.problem, 0)
    for space, tokens in (few, 96), (many, 640):
        inside, outside = (
            [gemm.launch[0].program for gemm in experts.resolve(n, 2)[2:4]] for n in (tokens, tokens + 1)
        )
        assert all(each in chosen(space) for each in inside) and all(each in space.rule_programs() for each in outside)
    q, kv = (torch.empty(1, 300, count, 64, dtype=torch.bfloat16) for count in (8, 2))
    for causal in (True, False):
        call = attention.Call(Inputs(q, kv, kv, *[None] * 10), make_options(None, causal, None, 0, 0, 0, 0, 0, 4), None)
        assert ([call.launches[0].kernel.program] == chosen(heads)) == causal


def test_a_row_keeps_its_bits_under_a_tuned_split(tmp_path):
    """On the CPU, from the kernels' own source."""
    stored, x = random_weight(40, 1024, "nvfp4"), torch.randn(35, 1024).half()
    problem, w = LinearProblem(40, 1024, "nvfp4", "fp16", batch_invariant=True), stored.pack(torch.float16)
    with host_gpu("sm_80", tmp_path):
        (space,) = LinearSpace.of(problem, driver.device_target(0))
        tables.store(table_of(driver.device_name(0), (space, family(space))))
        run = (runner := LinearRunner(problem, 0)).run
        results = [run(x[:m], w._tiles, w._scales, None, poisoned(m, 40, dtype=x.dtype, device="cpu")) for m in (7, 35)]
    assert runner.tuned.choices and torch.equal(results[0], results[1][:7])
    stored.check(results[1], x)


@given(linear_problems | moe_problems | attention_problems(), targets, st.integers(1, 16), st.data())
def test_any_candidate_of_any_band_survives_a_table_and_fits(problem, target, top_k, data):
    kinds = {LinearProblem: LinearSpace, MoeProblem: MoeSpace, AttentionProblem: AttentionSpace}
    (space,) = kinds[type(problem)].of(problem, target)
    band = data.draw(st.sampled_from([band.name for band in bands_of(space, top_k)]))
    choice = data.draw(st.sampled_from(space.candidates(band)))
    assert all(program.shared_bytes <= target.shared_bytes for program in space.programs(choice))
    if band not in space.bands_of_one_split():
        stored = table.decode(table.encode(table_of(GPU, (space, {band: choice}))))
        assert tuning.look_up([space], stored).choices == {band: choice}


@given(moe_problems, targets)
def test_batch_invariant_experts_keep_the_rules_split(problem, target):
    space = MoeSpace(replace(problem, batch_invariant=True), target)
    plans = all_plans(space.problem, target) + [plan for band in space.bands() for plan in space.candidates(band)]
    assert len({(plan.up.warps, plan.down.warps) for plan in plans}) == 1
