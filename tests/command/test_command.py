import json
import os
import signal

import pytest
import torch
from typer.testing import CliRunner

from cache_tool.main import app
from nvrtc_kernels.jit import compiler
from nvrtc_kernels.jit.request import Request
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.attention.problem import AttentionProblem, MergeProblem
from nvrtc_kernels.ops.moe.problem import MoeProblem
from tests.support.paths import GOLDEN
from tests.support.processes import entries, get, run, start

pytestmark = pytest.mark.usefixtures("empty_cache")
TINY = ["prewarm", "--shape", "64x64", "--gpu", "a100"]


def command(*words, status=0):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


def test_prewarm_builds_once_then_list_and_show_describe_it(monkeypatch):
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)
    monkeypatch.setenv("NVRTC_KERNELS_JIT", "0")  # an image that serves with it must still be able to prewarm
    assert command(*TINY, "--dry-run", "--json")["compiled"] == 0 and command("list", "--json") == []
    first, second, forced = (command(*TINY, *more, "--json") for more in ([], [], ["--force"]))
    count = first["kernels"]
    assert [(report["compiled"], report["cached"]) for report in (first, second, forced)] == [
        (count, 0),
        (0, count),
        (count, 0),
    ]
    assert first["shapes"][0].items() >= {"op": "linear", "format": "nvfp4", "n": 64, "k": 64}.items()
    assert "never ran" in first["notes"][0]
    listed = command("list", "--json")
    key = listed[0]["key"][:12]
    assert len(listed) == count and key in command("list")
    shown = command("show", key, "--json")
    assert 0 < shown["registers"] < 256 and shown["shared_bytes"] > 0 and "--gpu-architecture=sm_80" in shown["options"]
    assert shown["source"] in command("show", key) and "__global__" in shown["source"]
    assert "no entries match" in command("show", "../x", status=1)


def test_an_architecture_covers_its_gpus_and_turing_gets_fp16(monkeypatch):
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)

    def kernels(*words):
        return command("prewarm", "--shape", "5120x1024", "--dry-run", "--json", *words)["kernels"]

    assert kernels("--arch", "sm_89") == kernels("--gpu", "l4,l40s", "--gpu", "rtx4090") > kernels("--gpu", "l4")
    assert kernels("--arch", "sm_89", "--sms", "20") > kernels("--arch", "sm_89")
    assert kernels("--gpu", "t4") > 0
    assert "use fp16" in command("prewarm", "--shape", "64x64", "--gpu", "t4", "--dtype", "bf16", status=1)


def test_a_recording_replays(tmp_path):
    record = tmp_path / "used.jsonl"
    script = """
from nvrtc_kernels.jit.request import Request
from nvrtc_kernels.ops.custom.problem import CustomProblem
from nvrtc_kernels.ops.gemm.problem import LinearProblem
for _ in range(2):
    Request("linear", LinearProblem(64, 64, "nvfp4"), gpu_target("a100")).record()
    Request("custom", CustomProblem("tiny", program().template, {"n": 7}, ["P"], 1, 0), gpu_target("h100")).record()
"""
    for _ in range(2):
        run(script, NVRTC_KERNELS_RECORD=str(record))
    assert len(record.read_text().splitlines()) == 4
    assert len(command("prewarm", "--spec", record, "--json")["shapes"]) == 2
    assert command(*TINY, "--json")["compiled"] == 0 and not get(7)


def test_an_interrupted_prewarm_resumes(empty_cache):
    words = ["prewarm", "--shape", "64x64,128x64,192x64", "--gpu", "a100", "--json"]
    script = f"""
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
write = files.write_atomically
def write_then_interrupt(*args):
    files.write_atomically = write
    write(*args)
    os.kill(os.getpid(), signal.SIGINT)
files.write_atomically = write_then_interrupt
signal.signal(signal.SIGINT, signal.default_int_handler)
from cache_tool.main import app
app({words})
"""
    interrupted = start(script)
    assert "Traceback" not in interrupted.communicate(timeout=120)[1] and interrupted.returncode in (
        1,
        128 + signal.SIGINT,
    )
    done, resumed = len(entries(empty_cache)), command(*words)
    assert 0 < done < resumed["kernels"] and resumed["cached"] == done


def test_layers_without_a_kernel_fail_the_command_after_the_rest_is_listed():
    output = command("prewarm", "--model", "llama-3.1-8b", "--gpu", "h100", "--tp", "3", "--dry-run", status=1)
    assert "42752 x 4096" in output and "error: no kernel for" in output and "32 heads" in output


def test_a_gap_in_experts_or_attention_fails_only_if_that_op_was_named():
    words = ["prewarm", "--model", "qwen3-30b-a3b", "--gpu", "h100", "--tp", "16", "--dry-run"]
    assert "note: no kernel for" in command(*words) and "48 cuts a fp8_block scale" in command(*words)
    assert "48 cuts a fp8_block scale" in command(*words, "--ops", "moe", status=1)
    assert "2048 x 768, 8 experts" in command(*words, "--ops", "moe", "--ep")
    assert "use fp16" in command(*words, "--ops", "attention", "--gpu", "t4", "--dtype", "bf16", status=1)


def test_every_shape_of_a_model_has_the_same_keys():
    words = ["--model", "nemotron-3-super", "--gpu", "h100", "--tp", "4", "--page-size", "64", "--kv-dtype", "fp8"]
    shapes = command("prewarm", *words, "--dry-run", "--json")["shapes"]
    assert {shape["op"] for shape in shapes} == {"linear", "moe", "attention"}
    assert all(shape.keys() >= {"op", "format", "n", "k", "experts", "layers"} for shape in shapes)
    assert shapes[-1].items() >= {"format": "fp8", "heads": 8, "kv_heads": 1, "head_dim": 128, "page_size": 64}.items()


def test_specs_of_experts_and_attention_name_kernels_that_the_models_prewarm_built(monkeypatch):
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)
    monkeypatch.setattr(compiler, "compile_source", lambda *_: compiler.Compiled(b"only its key matters", "", "13.0"))
    folder, target = GOLDEN / "tiny_nemotron_h_mixed", gpu_target("a100")
    built = command("prewarm", "--model", folder, "--gpu", "a100", "--ops", "moe,attention", "--json")
    requests = [
        Request("moe", MoeProblem(8, 64, 80, "nvfp4", "nvfp4", "relu2"), target),
        Request("attention", AttentionProblem(2, 1, 64, 64, page_size=1), target),
        Request("merge_state", MergeProblem(64), target),
    ]
    spec = "".join(request.to_json() for request in requests)
    replayed = command("prewarm", "--spec", spec, "--json")
    assert replayed["compiled"] == 0 and 10 < replayed["cached"] <= built["compiled"]
    assert "8 experts of 64 x 80" in (table := command("prewarm", "--spec", spec)) and "2/1 heads of 64/64" in table


def test_verify_prune_clear_export_and_import(empty_cache, tmp_path):
    for n in range(4):
        get(n)
    paths = entries(empty_cache)
    (bystander := paths[0].with_name("notes.cubin")).write_text("mine")
    assert command("export", tmp_path / "bundle", "--json")["kernels"] == 4
    paths[3].write_bytes(b"junk")
    assert paths[3].name in command("verify", status=1) and "verify --fix" in command("doctor", status=1)
    assert command("verify", "--fix", "--json")["removed"] == 1 and not command("verify", "--json")["damaged"]

    for path, days in zip(paths, (40, 3, 1), strict=False):
        os.utime(path, (0, path.stat().st_mtime - days * 86_400))
    assert command("prune", "--max-size", "0", "--dry-run", "--json")["removed"] == 3
    command("prune", "--max-age", "30d")
    assert [path.exists() for path in paths[:3]] == [False, True, True]
    command("prune", "--max-size", f"{1.5 * paths[2].stat().st_size / 1024:.1f}KiB")
    assert [path.exists() for path in paths[:3]] == [False, False, True]
    assert command("clear", "--json")["removed"] == 1 and entries(empty_cache) == [bystander]
    assert command("import", tmp_path / "bundle", "--json")["kernels"] == 4 and not any(get(n) for n in range(4))


def test_doctor_gives_a_fix_for_each_problem(empty_cache, monkeypatch):
    assert {finding["check"] for finding in command("doctor", "--json")["findings"]} >= {
        "nvrtc",
        "driver",
        "torch",
        "cache",
    }
    empty_cache.write_text("a file in the way")
    monkeypatch.setenv("NVRTC_KERNELS_JIT", "maybe")
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_PATH", "/absent")
    problems = [finding for finding in command("doctor", "--json", status=1)["findings"] if finding["status"] != "ok"]
    assert all(finding["fix"] for finding in problems)
    assert all(any(word in finding["detail"] for finding in problems) for word in ("maybe", "not writable", "/absent"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("prewarm --gpu h100", "one of --model"),
        ("prewarm --shape 64 --gpu h100", "NxK"),
        ("prewarm --shape 64x72 --gpu h100", "multiple of 16"),
        ("prewarm --shape 99999999x64 --gpu h100", "N must be from 1"),
        ("prewarm --shape 64x64 --gpu h300", "known: t4"),
        ("prewarm --shape 64x64 --gpu h100 --format int3", "unknown format"),
        ("prewarm --shape 64x64 --gpu h100 --dtype fp32", "dtype"),
        ("prewarm --shape 64x64 --gpu h100 --tp 2", "--tp"),
        ("prewarm --shape 64x64 --arch sm_110a", "--sms"),
        ("prewarm --model absent --gpu h100", "no folder, file"),
        ("prewarm --model deepseek-v3 --gpu h100 --tp 0", "tp must be"),
        ("prewarm --model deepseek-v3 --gpu h100 --ops conv", "op 'conv'"),
        ("prewarm --model deepseek-v3 --gpu h100 --page-size -1", "page size must be"),
        ("prewarm --model deepseek-v3 --gpu h100 --kv-dtype fp8_e5m2", "KV dtype must be"),
        ("prewarm --model deepseek-v3 --gpu h100 --ops attention --dtype fp32", "dtype must be"),
        ("prewarm --shape 64x64 --gpu h100 --page-size 16", "--page-size"),
        ("prewarm --spec {", "not valid JSON"),
        ('prewarm --spec {"version":3}', "spec format 3"),
        ('prewarm --spec {"version":1,"op":"linear","problem":{"n":1},"target":{}}', "request 1 of the spec"),
        ("prewarm --spec absent.json", "cannot read absent.json"),
        ("prune", "--max-size"),
        ("prune --max-age 30", "such as 30d"),
        ("bench --rows 1,x", "--rows"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(words, cause):
    assert cause in command(*words.split(), status=2)


def test_the_demo_says_whether_kernels_ran(device):
    output = command("demo", *(["--gpu", "t4"] if device == "cpu" else []))
    assert (
        "First process: 4 kernels compiled" in output and "Second process: 0 kernels compiled, 4 cache hits" in output
    )
    assert ("No kernel ran" if device == "cpu" else "The kernels ran on the GPU") in output


@pytest.mark.gpu
def test_bench_checks_and_times_every_contender(dtype):
    report = command(
        "bench", "--shape", "8192x4096", "--format", "mxfp8", "--rows", "2", "--dtype", dtype, "--interleaved", "--json"
    )
    (cell,) = report["cells"]
    assert (
        set(cell["us"]) == set(cell["interleaved_us"]) == {"ours", "floor", "cublas"}
        and 0 < cell["errors"]["ours"] < 3e-3
    )


@pytest.mark.gpu
def test_a_prewarmed_checkpoint_is_served_with_jit_off(dtype):
    folder = GOLDEN / "tiny_llama_mixed"
    command("prewarm", "--model", folder, "--dtype", dtype)
    script = "from nvrtc_kernels.tools.demo.layers import run_layers; print(run_layers(None)['disk_hits'])"
    assert run(script, NVRTC_KERNELS_JIT="0") == "4"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_what_needs_a_gpu_says_so():
    assert "needs a GPU" in command("bench", status=1)
    assert "to plan for, such as h100" in command("prewarm", "--shape", "64x64", status=2)


def test_the_plot_has_a_curve_for_each_contender(tmp_path):
    from nvrtc_kernels.tools.bench.linear import Cell
    from nvrtc_kernels.tools.bench.plot import draw

    cells = [Cell(64, 64, "fp8", "bf16", rows, {"ours": 1.0, "cublas": 2.0 * rows}, {}, {}, {}) for rows in (1, 16)]
    draw(cells, "some GPU", tmp_path / "speed.svg")
    drawn = (tmp_path / "speed.svg").read_text()
    assert "nvrtc_kernels" in drawn and "cuBLAS, unquantised" in drawn and "Humming" not in drawn
