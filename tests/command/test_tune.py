"""The tune verb, with real worker processes. Without a GPU, their card is simulated."""

import json
import runpy
from collections import Counter

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit import tables
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.space import LinearSpace
from nvrtc_kernels.quant.formats import dtype_name
from nvrtc_kernels.tools.tuning import meter, run
from nvrtc_kernels.tools.tuning.bands import bands_of
from nvrtc_kernels.warmup import prewarm
from tests.command.test_command import command
from tests.support.paths import GOLDEN, ROOT
from tests.support.tuning import pretend_gpu

pytestmark = pytest.mark.usefixtures("empty_cache")
TUNE = "tune", "--shape", "256x512"
SPACE = LinearSpace(LinearProblem(256, 512, "nvfp4"), gpu_target("a100"))


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """A simulated A100. Gives what it has timed since the last look."""
    pretend_gpu(monkeypatch, "a100", "NVIDIA A100")
    monkeypatch.setattr(run, "BENCH", "tests.support.tuning:SimulatedBench")
    monkeypatch.setenv("TIMED_LOG", str(log := tmp_path / "timed"))
    log.touch()

    def lines():
        found = log.read_text().splitlines()
        log.write_text("")
        return found

    return lines


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(prewarm, "_build", lambda slots, *_: len(slots))


def test_tuning_stores_the_table_with_its_kernels_and_a_second_run_keeps_it(timed, tmp_path, empty_cache):
    output = command(*TUNE, "--plot", tmp_path / "times.png")
    assert "Tuned 1 of 1 layers" in output and "1 tuned, 0 kept" in output and timed()
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG") and not list(empty_cache.rglob("*.unfinished"))
    (layer,) = command(*TUNE, "--json")["layers"]
    assert layer["state"] == "kept" and not timed()
    assert all(each["tuned_us"] <= each["rule_us"] for each in layer["timings"])
    assert nk.explain_linear(256, 512, gpu="a100").tiling == layer["choices"]["1 to 8 rows"]
    plan = command("prewarm", "--shape", "256x512", "--dry-run", "--json")
    assert plan["cached"] == plan["kernels"] == len(command("list", "--json")) > len(SPACE.rule_programs())
    assert command(*TUNE, "--force", "--json")["layers"][0]["state"] == "tuned" and timed()


def test_a_model_gets_its_linear_layers_then_its_experts_then_its_attention(timed, uncompiled):
    report = command("tune", "--model", GOLDEN / "tiny_qwen3_moe_mixed", "--page-size", "32", "--json")
    (table,), _ = tables.scan()
    assert {layer["state"] for layer in report["layers"]} == {"tuned"} and len(table.layers) == len(report["layers"])
    assert list(dict.fromkeys(layer.op for layer in table.layers)) == ["linear", "moe", "attention"]
    heads = [layer for layer in table.layers if layer.op == "attention"]
    assert {(each.problem["page_size"], each.problem["ver"]) for each in heads} == {(0, 4), (1, 4), (16, 4)}
    assert "stale" not in command("doctor")


def test_a_run_that_was_stopped_goes_on_without_timing_anything_twice(timed, uncompiled, empty_cache, monkeypatch):
    whole, all_timed = command(*TUNE, "--json")["layers"], timed()
    tables.store(tables.scan()[0][0]).unlink()
    assert "1 layers left" in command(*TUNE, "--budget", "0s") and len(first := timed()) == 1
    checks = iter(range(60))

    def interrupt(budget):
        if next(checks, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(meter.Budget, "check", interrupt)
        command(*TUNE, status=130)
    (journal,) = empty_cache.rglob("*.unfinished")
    with journal.open("a") as file:
        file.write('\n["a line that was cut sh')
    assert not tables.scan()[0] and len(second := timed()) > 30
    assert command(*TUNE, "--json")["layers"] == whole and first + second + timed() == all_timed


def test_candidates_that_hang_die_are_wrong_or_do_not_compile_are_dropped(timed, uncompiled, monkeypatch):
    band = bands_of(SPACE, 8)[0]
    best = command(*TUNE, "--json")["layers"][0]["choices"][band.name]
    lines = [line for line in timed() if band.name in line]
    tried = [repr(each) for each in SPACE.candidates(band.name) if each not in band.rule and repr(each) != best]
    first = [each for line in lines[:8] for each in tried if each in line]
    faults = {"WRONG": best, "HANGS": first[0], "DIES": first[1], "UNBUILT": first[2]}
    for name, choice in faults.items():
        monkeypatch.setenv(name, choice)
    monkeypatch.setattr(meter, "CANDIDATE_SECONDS", 3)
    (layer,) = command(*TUNE, "--force", "--json")["layers"]
    assert [layer["dropped"][choice] for choice in faults.values()] == [
        "differs from the reference",
        "was stopped after 3 seconds",
        "ended its process with status -9",
        "does not compile",
    ]
    assert layer["state"] == "tuned" and not set(faults.values()) & set(layer["choices"].values())


@pytest.mark.parametrize("passes", [0, 1], ids=["at once", "only when it is timed again"])
def test_a_candidate_that_fails_in_one_band_is_out_of_all(passes, timed, uncompiled, monkeypatch):
    choices = command(*TUNE, "--json")["layers"][0]["choices"]
    ((common, count),) = Counter(choices.values()).most_common(1)
    bands = [band for band, choice in choices.items() if choice == common]
    for name, value in {"WRONG": common, "WRONG_IN": bands[count // 2], "PASSES": str(passes)}.items():
        monkeypatch.setenv(name, value)
    assert count > 2 and common not in command(*TUNE, "--force", "--json")["layers"][0]["choices"].values()


def test_a_forced_run_that_was_stopped_goes_on_without_the_flag(timed, uncompiled):
    words = *TUNE, "--shape", "512x256", "--json"
    runs = [(), ("--force", "--budget", "0s"), (), ()]
    states = [{layer["state"] for layer in command(*words, *more)["layers"]} for more in runs]
    assert states == [{"tuned"}, {"left"}, {"tuned"}, {"kept"}]


def test_a_layer_whose_own_kernel_fails_is_named_and_the_others_are_tuned(timed, uncompiled, monkeypatch):
    monkeypatch.setenv("WRONG", repr(bands_of(SPACE, 8)[0].rule[0]))
    output = command(*TUNE, "--shape", "34816x5120", status=1)
    assert "error: linear nvfp4-bf16-256x512 was not tuned: differs from the reference" in output
    assert [layer.problem["n"] for layer in tables.scan()[0][0].layers] == [34816]


def test_fp8_activations_wait_for_their_validation(timed, uncompiled, monkeypatch):
    pretend_gpu(monkeypatch, "l4", "NVIDIA L4")
    words = *TUNE, "--format", "fp8", "--input-format", "fp8", "--json"
    assert len((report := command(*words))["layers"]) == 1 and "doctor --validate" in report["notes"][0]
    monkeypatch.setenv("NVRTC_KERNELS_UNVALIDATED", "fp8")
    assert [layer["state"] for layer in command(*words)["layers"]] == ["kept", "tuned"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--budget 5", "such as 30d"),
        ("--top-k 0", "from 1 to 1024 experts"),
        ("--ops mm_fp4", "--ops takes linear, moe, attention"),
        ("--plot /no/such/folder/a.png", "no folder"),
        ("--model llama-3.1-8b", "one of --model"),
    ],
)
def test_bad_usage_is_refused_before_any_timing(words, cause, timed):
    assert cause in command(*TUNE, *words.split(), status=2) and not timed()


def test_the_benchmark_of_tunings_quality_compares_with_the_fastest_candidates(timed, monkeypatch, tmp_path):
    monkeypatch.setenv("NVRTC_KERNELS_ARCH", "")
    script = runpy.run_path(str(ROOT / "benchmarks" / "tuning_quality.py"))
    found = script["summary"](script["measure_layers"]("sm_80", range(2), tmp_path))
    assert 1 <= found["tuned"] < found["rule"] and 1 <= found["scrambled"] < found["rule"] and found["worst loss"] <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["linear", "moe", "attention"])
def test_on_a_gpu_every_op_is_tuned_and_no_candidate_fails(op, dtype):
    model = "--model", GOLDEN / "tiny_qwen3_moe_mixed", "--page-size", "16", "--kv-dtype", "fp8"
    layers = ("--shape", "200x672") if op == "linear" else model
    report = command("tune", *layers, "--ops", op, "--dtype", dtype_name(dtype), "--json")
    for layer in report["layers"]:
        assert (layer["state"], layer["dropped"]) == ("tuned", {}), json.dumps(layer["dropped"], indent=1)
        assert layer["timings"] and all(each["tuned_us"] <= 1.01 * each["rule_us"] for each in layer["timings"])
    assert report["gpu"] == torch.cuda.get_device_name(0)
