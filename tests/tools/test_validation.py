"""A kernel that never ran on its hardware stays off until the user opts in, or `doctor --validate` has passed it."""

import json
import math
import shutil
import sys
import warnings
from dataclasses import asdict, replace

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit import driver, gate
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.attention import runner
from nvrtc_kernels.ops.attention.plan import GATE
from nvrtc_kernels.ops.gemm.fp8 import admits_fp8
from nvrtc_kernels.tools.validation import run
from nvrtc_kernels.tools.validation.child import judge
from nvrtc_kernels.tools.validation.comparison import Comparison
from nvrtc_kernels.tools.validation.report import DONE, Result
from tests.command.test_command import command
from tests.ops.attention.test_on_host import forget_kernels, on_host
from tests.support.attention_oracle import Case
from tests.support.hopper_harness import blackwell_gpu
from tests.support.paths import STORED

pytestmark = pytest.mark.usefixtures("empty_cache")
GOOD = json.dumps(asdict(Result("a case", "", 1e-3, 1e-2, 12.5, 40.0)))
BAD = json.dumps(asdict(Result("another case", "differs from the portable kernel", 0.5, 1e-2)))


@pytest.fixture(autouse=True)
def nothing_announced(monkeypatch):
    monkeypatch.setattr(gate, "_announced", set())


@pytest.fixture
def b200(monkeypatch):
    """What the driver would say on a machine with two of them."""
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)
    monkeypatch.setattr(driver, "gpu_count", lambda: 2)
    monkeypatch.setattr(driver, "cuda_version", lambda: (13, 0))
    monkeypatch.setattr(driver, "device_name", lambda index: "NVIDIA B200")
    monkeypatch.setattr(driver, "device_target", lambda index: gpu_target("b200"))


def child_that(monkeypatch, *lines, then="pass"):
    script = f"import os, time\nfor line in {lines!r}: print(line, flush=True)\n{then}"
    monkeypatch.setattr(run, "CHILD", (sys.executable, "-c", script))


def kernels_used():
    return {each.kernel.program.name for call in runner._calls.values() for each in call.launches}


def test_a_pass_is_stored_for_every_gpu_of_that_model_and_reported(b200, monkeypatch):
    assert "has not passed a validation" in command("doctor") and not GATE.is_open(0)
    child_that(monkeypatch, "a library's chatter", "17", GOOD, DONE)
    report = command("doctor", "--validate")
    assert report.count("attention on NVIDIA B200 (sm_100a, 148 SMs) passed") == 1
    assert all(part in report for part in ("12.5", "40.0", "NVRTC 13.", "passed its validation"))
    assert GATE.is_open(0) and GATE.is_open(1)
    assert command("doctor", "--validate", "--json")["trials"][0]["results"] == [json.loads(GOOD)]


@pytest.mark.parametrize(
    ("lines", "then", "symptom"),
    [
        ((GOOD, BAD, DONE), "pass", "failed 1 of 2"),
        ((GOOD, '{"starting": "the next"}'), "time.sleep(999)", "stopped after 2 seconds in or after 'the next'"),
        ((GOOD,), "raise RuntimeError('illegal instruction')", "status 1: RuntimeError: illegal instruction"),
        ((GOOD, DONE), "os.abort()", "status -6"),
        ((GOOD,), "pass", "ended early"),
        ((DONE,), "pass", "ended early"),
    ],
    ids=["wrong", "hung", "raised", "crashed", "cut short", "compared nothing"],
)
def test_any_other_end_withdraws_a_pass(lines, then, symptom, b200, monkeypatch):
    GATE.record(0, True)
    child_that(monkeypatch, *lines, then=then)
    report = command("doctor", "--validate", "--time-limit", 2 if "sleep" in then else 60, status=1)
    assert symptom in report and "keep the portable path" in report and not GATE.is_open(0)


@pytest.mark.parametrize(
    ("timings", "complaint"),
    [
        ([("wide", 10, 40), ("skinny", 11, 10), ("skinny", 8, 10)], ""),
        ([("wide", 10, 40), ("skinny", 15, 10), ("skinny", 9.6, 10)], "passed, but skinny takes 1.20 times as long"),
    ],
)
def test_a_kernel_that_is_right_but_slower_stays_off(timings, complaint, b200, monkeypatch):
    GATE.record(0, True)
    results = (json.dumps(asdict(Result("a case", "", 0, 1, *times, kernel))) for kernel, *times in timings)
    child_that(monkeypatch, *results, DONE)
    report = command("doctor", "--validate")
    assert complaint in report and ("keep the portable path" in report) == bool(complaint)
    assert [each.is_open(0) for each in run.gated(0)] == [not complaint] * 3


def test_a_pass_holds_only_for_its_gpu_and_its_kernel(b200, monkeypatch):
    GATE.record(0, True)
    changed = replace(GATE, sample=lambda target: GATE.sample(target)[:1])
    assert GATE.is_open(0) and not changed.is_open(0)
    monkeypatch.setattr(driver, "device_name", lambda index: "NVIDIA GB200")
    assert not GATE.is_open(0)


def test_read_only_caches_hold_passes_and_the_writable_one_overrules_them(b200, monkeypatch, empty_cache, tmp_path):
    GATE.record(0, True)
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_PATH", str(shutil.move(empty_cache, tmp_path / "image")))
    assert GATE.is_open(0)
    GATE.record(0, False)
    assert not GATE.is_open(0)


def test_a_damaged_verdict_is_no_pass(b200, empty_cache):
    GATE.record(0, True)
    (path,) = empty_cache.glob("validated/*")
    good = path.read_text()
    edits = ('"version": 1', '"version": 2'), ("true", '"yes"'), ("attention-", "other-")
    for text in ("", good[:-1], "[]", "[" * 100_000, "\udcff", *(good.replace(*edit) for edit in edits)):
        path.write_text(text, errors="surrogateescape")
        assert not GATE.is_open(0)


def test_a_version_1_verdict_still_opens(b200, empty_cache, monkeypatch):
    stored = STORED / "verdict-1.json"
    name = json.loads(stored.read_text())["name"]
    (empty_cache / name).parent.mkdir(parents=True)
    shutil.copy(stored, empty_cache / name)
    assert replace(GATE, sample=lambda target: []).is_open(0)


def test_bad_requests_are_refused(b200, monkeypatch, empty_cache):
    assert "time limit" in command("doctor", "--validate", "--time-limit", "nan", status=2)
    empty_cache.write_text("")
    assert "cannot store a verdict" in command("doctor", "--validate", status=1)
    monkeypatch.setattr(driver, "device_target", lambda index: gpu_target("h100"))
    assert "Nothing to validate" in command("doctor", "--validate")
    monkeypatch.setenv("NVRTC_KERNELS_UNVALIDATED", "atention")
    assert "not 'atention'" in command("doctor", status=1)


def test_a_comparison_fails_on_any_wrong_or_changing_element():
    expected = torch.randn(5, 64) * torch.tensor([1e-6, 1, 1e6, 0, 1]).view(-1, 1)
    expected[4, 0] = -torch.inf

    def fault(change):
        return judge(Comparison("", lambda: change(expected.clone()), lambda: expected, 0.01)).fault

    assert not fault(lambda x: x * 1.005)
    for row, value in ((0, 1e-4), (1, torch.nan), (3, 1e-9), (4, 0.0)):
        assert "differs" in fault(
            lambda x, at=row, to=value: x.index_put((torch.tensor(at), torch.tensor(0)), torch.tensor(to))
        )
    assert "changes" in fault(lambda x: x * (1 + 1e-3 * torch.rand(())))


def test_calls_take_the_portable_path_and_say_so_once(tmp_path):
    cases = [Case([n], [20], (1, 1), options={"num_splits": 1}) for n in (3, 4)]
    with on_host("sm_100a", tmp_path), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        cases[0].verify(), cases[1].verify()
        assert kernels_used() == {"attention_mma"}
        assert sum("doctor --validate" in str(warning.message) for warning in said) == 1
        GATE.record(0, True), forget_kernels()
        cases[0].verify()
        assert kernels_used() == {"attention_tcgen05"}


def test_fp8_activations_wait_for_a_pass_on_ada(b200, monkeypatch):
    monkeypatch.setattr(driver, "device_target", lambda index: gpu_target("l40s"))
    with pytest.warns(RuntimeWarning, match="fp8 takes the portable path.*doctor --validate"):
        assert not admits_fp8(gpu_target("l40s"), 0)
    child_that(monkeypatch, GOOD, DONE)
    assert "fp8 on NVIDIA B200 (sm_89, 142 SMs) passed" in command("doctor", "--validate")
    assert admits_fp8(gpu_target("l40s"), 0)


def test_explain_follows_the_opt_in(monkeypatch):
    assert nk.explain_attention(16, 16, 192, 128, queries=2048, keys=2048, gpu="b200").kernel == "attention_mma"
    monkeypatch.setenv("NVRTC_KERNELS_UNVALIDATED", "mm_fp4, Attention")
    plan = nk.explain_attention(16, 16, 192, 128, queries=2048, keys=2048, gpu="b200")
    assert plan.kernel == "attention_tcgen05" and "never ran" in plan.tested


LOST_COMMIT = {"tcgen05_commit(&cta.handovers[q_tile].values_done);": ""}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("edits", "seconds", "symptom", "kernel"),
    [
        ({}, 300, "SMs) passed", "attention_tcgen05"),
        ({"kEightRows = 8 * 128": "kEightRows = 4 * 128"}, 300, "differs from the portable kernel", "attention_mma"),
        (LOST_COMMIT | {"ticks, 8;": "ticks, 1;"}, 300, "ended early", "attention_mma"),
        (LOST_COMMIT, 25, "was stopped", "attention_mma"),
    ],
    ids=["right", "wrong", "trapped", "hung"],
)
def test_the_whole_command_on_hopper(edits, seconds, symptom, kernel, monkeypatch):
    monkeypatch.setattr(run, "CHILD", (sys.executable, "-m", "tests.support.validating", json.dumps(edits)))
    monkeypatch.setattr(run, "GATES", (GATE,))
    monkeypatch.setattr(run, "_NOISE", math.inf)  # stand-ins are slow
    forget_kernels()
    try:
        with blackwell_gpu("sm_100a", 132, unvalidated=False), warnings.catch_warnings(record=True):
            assert symptom in command("doctor", "--validate", "--time-limit", seconds, status=int(bool(edits)))
            Case([300], [300], (2, 1), (128, 128), device="cuda", options={"num_splits": 1}).verify()
            assert kernels_used() == {kernel}
    finally:
        forget_kernels()


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["mm_fp4", "fp8", "tma"])
def test_the_sm120_kernels_pass_on_hopper(op, monkeypatch):
    monkeypatch.setattr(run, "CHILD", (sys.executable, "-m", "tests.support.validating", "{}"))
    monkeypatch.setattr(run, "GATES", [each for each in run.GATES if each.name == op])
    monkeypatch.setattr(run, "_NOISE", math.inf)
    with blackwell_gpu("sm_120a", 132, unvalidated=False):
        (trial,) = command("doctor", "--validate", "--json")["trials"]
        assert trial["op"] == op and run.GATES[0].is_open(0)
    timed = [result for result in trial["results"] if result["native_us"]]
    assert timed and (op != "fp8" or all(result["error"] > 0.01 for result in timed))  # so the activations were FP8
    assert op != "mm_fp4" or {result["kernel"] for result in trial["results"]} == {"mm_fp4_native", "mm_fp4_tiled"}
