"""The package works outside the checkout, with no compiler on the PATH."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytest.importorskip("hatchling")
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_demo_runs(origin, tmp_path, empty_cache):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))
    if origin == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *words.split()], cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, package], check=True)
    shutil.rmtree(source)

    env = os.environ | {"PATH": "", "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}

    def output(*words):
        return subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=env, check=True, capture_output=True, text=True
        ).stdout

    assert output("-c", "from nvrtc_kernels.jit.render import TEMPLATES; print(TEMPLATES)").startswith(str(site))
    report = json.loads(output(site / "bin" / "nvrtc-kernels", "demo", "--json"))
    assert (report["first"]["compiles"], report["second"]["disk_hits"]) == (4, 4)
    shown = output(ROOT / "examples" / "silu_and_mul.py")  # it includes our headers and NVIDIA's
    assert "Prewarmed 1" in shown or "against torch" in shown
