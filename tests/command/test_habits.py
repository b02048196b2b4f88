"""The command as operators meet it: in scripts and image builds, on shared disks, and with bad input."""

import errno
import json
import os
import pwd
import re
import shutil
import signal
import stat
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import nvrtc_kernels as nk
from cache_tool.main import _VERBS
from nvrtc_kernels.checkpoints import patterns
from nvrtc_kernels.jit import files
from tests.command.test_command import command
from tests.support.paths import GOLDEN
from tests.support.processes import entries, get, start

pytestmark = pytest.mark.usefixtures("empty_cache")
PLAN = ["--gpu", "h100", "--dry-run", "--json"]


def spec(n):
    template = 'extern "C" __global__ void f(int* x) { x[0] = ${ n }; }'
    problem = {
        "name": "f",
        "template": template,
        "params": {"n": n},
        "arguments": ["P"],
        "threads": 1,
        "shared_bytes": 0,
    }
    target = {"arch": "sm_90a", "sms": 132, "shared_bytes": 232448}
    return json.dumps({"version": 1, "op": "custom", "problem": problem, "target": target})


def test_version_and_help():
    assert command("--version") == f"nvrtc-kernels {nk.__version__}\n"
    assert "..." not in command("--help").partition("Commands:")[2]
    for verb in _VERBS:
        assert not re.search(r"<(str|int|float|path)>|\b(TEXT|INTEGER|FLOAT|None)\b", command(verb, "--help"))


def test_progress_lines_outside_a_terminal():
    output = command("prewarm", "--spec", "".join(map(spec, range(20))))
    assert re.findall(r"Compiled (\d+) of 20", output) == [str(done) for done in range(0, 21, 2)]


def test_a_refusal_is_json_too():
    assert "NxK" in command("prewarm", "--shape", "64", *PLAN, status=2)["error"]
    assert "--shap" in command("prewarm", "--shap", "64x64", *PLAN, status=2)["error"]
    assert "no entries match" in command("show", "0", "--json", status=1)["error"]


def test_shapes_name_their_gpus_and_ranks():
    words = "prewarm", "--model", "llama-3.1-8b", "--tp", "1", "--tp", "4", "--gpu", "a100", "--ops", "linear"
    shapes = {(each["n"], each["k"]): each for each in command(*words, *PLAN)["shapes"]}
    assert (shapes[6144, 4096]["tp"], shapes[1536, 4096]["tp"], shapes[1024, 4096]["tp"]) == ([1], [4], [1, 4])
    assert shapes[6144, 4096]["gpus"] == ["a100", "h100/h200/h800"]
    assert re.search(r"1536 x 4096 +4 +a100 ", command(*words, "--dry-run"))


def test_list_filters_and_show_gives_a_date():
    command("prewarm", "--spec", spec(71) + spec(82))
    (found,) = command("list", "SM_90a", "n71-", "--json")
    assert not command("list", "sm_80", "n71-", "--json") and found["key"][:12] in command("list", "n71-")
    assert re.search(r"last used: 20\d\d-\d\d-\d\d \d\d:\d\d\n", command("show", found["key"]))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("prune --max-age 1M", "minutes or months"),
        ("prune --max-age 1mo", "such as 30d"),
        ("prune --max-size lots", "such as 500MB"),
        ("prewarm --shape 64x64 --gpu h100 --ops attention", "nothing to build"),
        ("prewarm --model ~nosuchuser/c --gpu h100", "no home folder"),
        ("prewarm --spec ~nosuchuser/c", "no home folder"),
    ],
)
def test_bad_usage(words, cause):
    assert cause in command(*words.split(), status=2)


def test_a_long_spec_s_lines_are_not_compared_in_pairs(tmp_path, monkeypatch):
    """That would take quadratic time. Counting comparisons shows it without a clock."""
    seen, lines = Counter(), 200

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            seen["comparisons"] += 1
            return super().__eq__(other)

    def watch(fields):
        seen["names"] += "name" in fields
        return fields | {"name": Name(fields["name"])} if "name" in fields else fields

    (tmp_path / "spec").write_text("\n".join(map(spec, range(lines))))
    monkeypatch.setattr(json, "JSONDecoder", partial(json.JSONDecoder, object_hook=watch))
    report = command("prewarm", "--spec", tmp_path / "spec", "--dry-run", "--json")
    assert report["kernels"] == len(report["shapes"]) == seen["names"] == lines
    assert seen["comparisons"] <= 10 * lines


def test_a_target_with_too_little_shared_memory_is_refused():
    problem = {"experts": 4, "hidden": 128, "width": 48, "up_format": "fp8", "down_format": "fp8"}
    target = {"arch": "sm_90a", "sms": 132, "shared_bytes": 65536}
    text = json.dumps({"version": 1, "op": "moe", "problem": problem, "target": target})
    assert "fits in 65536 bytes" in command("prewarm", "--spec", text, status=1)


@pytest.mark.parametrize(
    ("change", "ignored", "cause"),
    [
        ({}, ["re:(\\w|\\w\\w?|\\.)*(?<=x)(?=\\1)"], "take longer than the limit"),
        ({}, ["re:a{99999999999}"], "counted repeats"),
        ({}, ["re:((a{999}){999}){999}"], "counted repeats"),
        ({}, ["re:" + "(" * 500 + ")" * 500], "nested too deeply"),
        ({"num_hidden_layers": 1024, "num_experts": 4096}, [], "experts in all"),
    ],
)
def test_a_config_that_would_take_too_long_is_refused(change, ignored, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.2)
    config = json.loads((GOLDEN / "tiny_qwen3_moe_mixed" / "config.json").read_text()) | change
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    config.pop("num_local_experts", None) if change else None
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cause in command("prewarm", "--model", tmp_path, *PLAN, status=2)["error"]


def test_stray_and_damaged_files_beside_the_weights(tmp_path):
    def plan():
        report = command("prewarm", "--model", folder, "--ops", "linear", *PLAN)
        return {(shape["n"], shape["k"]) for shape in report["shapes"]}, " ".join(report["notes"])

    def tower(n):
        return {"tower.fc.weight": torch.zeros(n, 32).to(torch.float8_e4m3fn), "tower.fc.weight_scale": torch.ones(())}

    folder = shutil.copytree(GOLDEN / "tiny_llama_fp8", tmp_path / "model")
    save_file(tower(48), folder / "tower.safetensors")
    (folder / "._model.safetensors").write_text("junk")
    shapes, notes = plan()
    assert (48, 32) in shapes and "safetensors" not in notes
    (folder / "cut.safetensors").write_text("junk")
    assert plan()[0] == shapes and "cut.safetensors" in plan()[1]
    save_file(tower(80) | {"other": torch.ones(1)}, folder / "zoo.safetensors")
    places = dict.fromkeys(tower(48), "tower.safetensors") | {"other": "zoo.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert plan()[0] == shapes and "safetensors" not in plan()[1]


def forbid(monkeypatch, owner, name, path):
    """The tests may run as root, whom no mode stops."""
    allowed = getattr(owner, name)

    def attempt(asked, *args):
        if asked == path:
            raise PermissionError(errno.EACCES, "Permission denied")
        return allowed(asked, *args)

    monkeypatch.setattr(owner, name, attempt)


def test_an_unreadable_cache_is_not_empty(empty_cache, monkeypatch):
    get()
    forbid(monkeypatch, Path, "iterdir", empty_cache)
    for verb in ("verify", "doctor", "list"):
        assert "Permission denied" in command(verb, status=1)


def test_an_unreadable_entry_is_not_damaged(empty_cache, monkeypatch):
    get()
    (path,) = entries(empty_cache)
    forbid(monkeypatch, files, "open_regular", path)
    report = command("verify", "--fix", "--json", status=1)
    assert (len(report["unreadable"]), report["damaged"], path.exists()) == (1, [], True)
    assert "1 unreadable" in command("doctor", status=1)


def test_the_group_can_read_a_shared_caches_entries_whatever_the_umask(empty_cache):
    empty_cache.mkdir()
    empty_cache.chmod(0o2770)
    before = os.umask(0o077)
    try:
        get()
    finally:
        os.umask(before)
    assert stat.S_IMODE(entries(empty_cache)[0].stat().st_mode) == 0o640


def test_a_user_without_a_home_folder(empty_cache, monkeypatch):
    get(1)
    for name in ("HOME", "XDG_CACHE_HOME", "NVRTC_KERNELS_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_PATH", str(empty_cache))
    assert not get(1) and len(command("list", "--json")) == 1
    assert "set NVRTC_KERNELS_CACHE_DIR" in command("prewarm", "--spec", spec(2), status=1)


def test_export_writes_through_a_link(tmp_path):
    get()
    (tmp_path / "latest").symlink_to("first.bundle")
    command("export", tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and command("import", tmp_path / "first.bundle", "--json")["kernels"] == 1


def test_a_folder_at_an_entrys_place_changes_all_or_nothing(empty_cache, tmp_path):
    get(1), get(2)
    first, last = entries(empty_cache)
    command("export", tmp_path / "bundle")
    last.unlink()
    (last / "mine").mkdir(parents=True)
    assert "Nothing was removed" in command("clear", status=1) and first.exists()
    first.unlink()
    assert "Nothing was imported" in command("import", tmp_path / "bundle", status=1) and not first.exists()
    (last / "mine").rmdir()
    command("clear")
    assert command("import", tmp_path / "bundle", "--json")["kernels"] == 2


@pytest.mark.parametrize(("step", "seconds"), [("compiler.compile_source", 30), ("files.write_atomically", 0.5)])
def test_a_second_interrupt_ends_the_process_without_a_traceback(step, seconds):
    """Once NVRTC has run, interrupts reach a waiting thread only when it wakes. So one case stalls before that."""
    script = f"""
{step} = lambda *_: os.write(1, b"stalled\\n") and time.sleep({seconds})
signal.signal(signal.SIGINT, signal.default_int_handler)
from cache_tool.main import app
app(["prewarm", "--spec", {"".join(map(spec, range(64)))!r}])
"""
    process = start(script)
    assert process.stdout.readline() == "stalled\n"
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.02)
    assert "Traceback" not in process.communicate(timeout=120)[1] and process.returncode in (130, -signal.SIGINT)
