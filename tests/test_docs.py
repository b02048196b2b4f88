"""Every example in the docs runs, and every figure is the measured one."""

import inspect
import json
import re
import runpy
import shlex
import shutil

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints.presets import PRESETS
from tests.command.test_command import command
from tests.support.paths import ROOT, STORED
from tests.support.processes import get

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh|dockerfile")).replace("\\\n", " ").splitlines()
    return [shlex.split(found[1], comments=True) for line in lines if (found := re.search("nvrtc-kernels (.*)", line))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run_and_their_own_assertions_hold(page):
    for example in blocks(page, "python"):
        assert "assert " in example
        exec(example, {})


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(page, empty_cache, tmp_path, monkeypatch):
    """prewarm only plans, since other tests build whole models. Three verbs need a GPU, and say so without one."""
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "used.jsonl").write_text(blocks("deployment.md", "json")[0])
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama-3.1-8b"]))
    shutil.copy(STORED / "table-1.json", tmp_path / "h200.json")
    get()  # a cache to export
    for verb, *words in commands(page):
        words = [tmp_path if word.startswith(("./", "/models/")) else word for word in words]
        if verb == "prewarm":
            assert command(verb, *words, "--dry-run", "--json")["kernels"] > 0
        elif (verb in ("bench", "tune") or "--validate" in words) and not torch.cuda.is_available():
            assert re.search("needs a GPU|no NVIDIA driver|no GPU", command(verb, *words, status=1))
        else:
            assert command(verb, *words, *["--budget", "0s"] * (verb == "tune"), "--json")


@pytest.mark.parametrize("function", [nk.flash_attn_func, nk.flash_attn_varlen_func, nk.flash_attn_with_kvcache])
def test_attentions_signatures_are_the_real_ones(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    assert f"{function.__name__}{inspect.Signature(bare)}" in " ".join(PAGES["attention.md"].split())


def test_the_figures_are_those_of_the_stored_run():
    tables = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    results, pages = json.loads(tables["RESULTS"].read_text()), [path.read_text() for path in tables["PAGES"]]
    assert [tables["filled"](page, results) for page in pages] == pages
    assert sorted(re.findall("<!-- figures: (.*) -->", "".join(pages))) == sorted(tables["BLOCKS"])


def test_the_support_page_is_what_the_code_answers():
    script, page = runpy.run_path(str(ROOT / "scripts" / "support_page.py")), PAGES["support.md"]
    assert script["filled"](page) == page and page.count("<!-- generated: ") == 2


@pytest.mark.parametrize("name", ["rmsnorm.py", "silu_and_mul.py"])
def test_the_example_kernels_run(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.search(r"no kernel ran\. Prewarmed 1|against torch: \d\.\de-03", capsys.readouterr().out)
