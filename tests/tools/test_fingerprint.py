"""scripts/fingerprint.py calls the ops' runners directly, so it must follow them."""

import runpy

import pytest

from nvrtc_kernels.jit.target import gpu_target
from tests.support.paths import ROOT


@pytest.mark.parametrize("op", ["linear", "moe", "mm_fp4", "fp4_quantize", "attention"])
def test_a_record_has_launches_and_does_not_depend_on_the_process(op, monkeypatch):
    script = runpy.run_path(str(ROOT / "scripts" / "fingerprint.py"))
    problem = next(each for name, each, gpu in script["compiled_requests"]() if (name, gpu) == (op, "h100"))
    first = script["launches_of"](op, problem, gpu_target("h100"))
    monkeypatch.setattr(script["linear"], "TICKET", 7)
    assert first and script["launches_of"](op, problem, gpu_target("h100")) == first
