"""What the plugins decide without an engine. tests/engines/ has the tests with the real ones."""

import re
import subprocess
import sys
from types import ModuleType

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints import algorithms
from nvrtc_kernels.integrations import sglang, vllm
from nvrtc_kernels.integrations.engines import policy
from nvrtc_kernels.integrations.engines.engine import Engine, require, wrap
from nvrtc_kernels.integrations.engines.switches import check_switches, enabled_parts
from nvrtc_kernels.warmup.engine_rule import Situation
from tests.support.paths import ROOT


@pytest.mark.parametrize(("group", "name"), [("vllm.general_plugins", "vllm"), ("sglang.srt.plugins", "sglang")])
def test_a_plugin_that_is_off_imports_next_to_nothing(group, name, monkeypatch):
    monkeypatch.delenv("NVRTC_KERNELS_ENABLE", raising=False)
    (target,) = re.findall(rf'"{group}"\]\n\w+ = "(.*)"', (ROOT / "pyproject.toml").read_text())
    script = f"""
import importlib, os, pkgutil, sys, typing
before = set(sys.modules)
pkgutil.resolve_name({target!r})()
print(*sorted(set(sys.modules) - before))
"""
    imported = subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True, text=True)
    ours = ("", ".integrations", ".integrations.engines", ".integrations.engines.switches", f".integrations.{name}")
    assert imported.stdout.split() == [f"nvrtc_kernels{each}" for each in (*ours, ".variables")]


def test_the_switches(monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_ENABLE", " Linear, moe,")
    assert enabled_parts() == {"linear", "moe"}
    monkeypatch.setenv("NVRTC_KERNELS_WEIGHT_ONLY", "maybe")
    with pytest.raises(ValueError, match="NVRTC_KERNELS_WEIGHT_ONLY must be 0 or 1, not 'maybe'"):
        check_switches()
    for name in ("WEIGHT_ONLY", "FP8_ACTIVATIONS"):
        monkeypatch.setenv(f"NVRTC_KERNELS_{name}", "1")
    with pytest.raises(ValueError, match="16 bits, but NVRTC_KERNELS_FP8_ACTIVATIONS=1 asks for FP8; unset one"):
        check_switches()
    monkeypatch.setenv("NVRTC_KERNELS_ENABLE", "1")
    for plugin, error in ((vllm, ValueError), (sglang, SystemExit)):  # SGLang swallows any Exception
        with pytest.raises(error, match="NVRTC_KERNELS_ENABLE must list some of linear,moe,attention,step, not '1'"):
            plugin.register()


@pytest.mark.parametrize(
    ("capability", "settings", "taken"),
    [
        (75, "", "NVFP4 W4A16_NVFP4 FP8 FP8_PB_WO MXFP8 AWQ gpt-oss"),
        (86, "FP8_ACTIVATIONS", "NVFP4 W4A16_NVFP4 FP8 FP8_PB_WO MXFP8 AWQ gpt-oss"),
        (89, "", "NVFP4 W4A16_NVFP4 MXFP8 AWQ gpt-oss"),
        (89, "FP8_ACTIVATIONS", "NVFP4+fp8 W4A16_NVFP4+fp8 MXFP8 AWQ+fp8 gpt-oss+fp8"),
        (90, "", "NVFP4 W4A16_NVFP4 FP8+fp8 FP8_PB_WO+fp8 MXFP8 AWQ gpt-oss"),
        (90, "WEIGHT_ONLY", "NVFP4 W4A16_NVFP4 FP8 FP8_PB_WO MXFP8 AWQ gpt-oss"),
        (90, "FP8_ACTIVATIONS", "NVFP4+fp8 W4A16_NVFP4+fp8 FP8+fp8 FP8_PB_WO+fp8 MXFP8 AWQ+fp8 gpt-oss+fp8"),
        (90, "FP8_ACTIVATIONS deterministic", "NVFP4 W4A16_NVFP4 MXFP8 AWQ gpt-oss"),
        (90, "FP8_ACTIVATIONS strict", "W4A16_NVFP4 AWQ gpt-oss"),
        (100, "", "W4A16_NVFP4 AWQ"),
        (120, "FP8_ACTIVATIONS", "W4A16_NVFP4+fp8 AWQ+fp8"),
        (120, "WEIGHT_ONLY", "NVFP4 W4A16_NVFP4 FP8 FP8_PB_WO MXFP8 AWQ gpt-oss"),
        (80, "WEIGHT_ONLY strict", "W4A16_NVFP4 AWQ gpt-oss"),
    ],
)
def test_which_layers_are_taken_and_with_which_activations(capability, settings, taken, monkeypatch):
    monkeypatch.setattr(policy, "capability", lambda: capability)
    for name in ("WEIGHT_ONLY", "FP8_ACTIVATIONS"):
        monkeypatch.setenv(f"NVRTC_KERNELS_{name}", str(int(name in settings)))
    engine = Engine("Test", (), lambda: "deterministic" in settings, lambda: "STRICT" if "strict" in settings else None)
    names = "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PB_WO", "NVFP4_AWQ", "MXFP8"
    known = {name: algorithms.modelopt({"quant_algo": name}) for name in names}
    known |= {"AWQ": algorithms.awq({}), "gpt-oss": algorithms.NATIVE_MXFP4}
    known["W8A8"] = algorithms.compressed({"weights": {"strategy": "channel"}, "input_activations": {"num_bits": 8}})
    known["groups of 32"] = algorithms.modelopt({"quant_algo": "W4A16_NVFP4", "group_size": 32})
    found = [
        "+".join(filter(None, (name, policy.situation(engine).input_format(algorithm))))
        for name, algorithm in known.items()
        if not policy.reason_to_leave(engine, algorithm)
    ]
    assert found == taken.split()


@pytest.mark.parametrize(
    ("capability", "call", "is_taken"),
    [
        (90, {}, True),
        (90, {"paged": False}, True),
        (90, {"paged": False, "fp8": True}, False),
        (90, {"sparse_heads": 64, "paged": False, "fp8": True}, True),
        (90, {"sparse_heads": 16}, False),
        (80, {}, True),
        (100, {}, False),
        (120, {}, True),
        (130, {}, False),
    ],
)
def test_attention_is_taken_only_where_it_is_no_slower(capability, call, is_taken):
    assert (Situation(capability).reason_to_leave_attention(**call) is None) == is_taken


def test_repeated_layers_share_a_log_line(caplog):
    caplog.set_level("INFO")
    engine = Engine("Test", (), bool)
    for name, reason in (("layers.0.w1", "a"), ("layers.17.w1", "a"), ("layers.0.w2", "a"), ("layers.3.w1", "b")):
        engine.keeps(name, reason)
    assert [line.split()[1] for line in caplog.messages] == ["layers.0.w1", "layers.0.w2", "layers.3.w1"]


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_library", module := ModuleType("some_library"))
    module.add = lambda a, b, c=0: a + b + c
    return module


def test_wrapping_twice_hooks_once(library):
    for _ in range(2):
        wrap("some_library:add", "a c ...", lambda original, *numbers: 10 * original(*numbers))
    assert library.add(1, 2) == 30


@pytest.mark.parametrize(
    ("target", "parameters", "complaint"),
    [
        ("some_library:sum", "", "some_library:sum is missing"),
        ("some_library.inner:add", "", "some_library.inner:add is missing"),
        ("some_library:add", "a b", "takes (a, b, c), not (a, b)"),
        ("some_library:add", "b a ...", "takes (a, b, c), not (b, a, ...)"),
    ],
)
def test_a_hook_that_moved_is_one_clear_error(target, parameters, complaint, library):
    engine = Engine("Test", ("1.0", "1.2"), bool)
    with pytest.raises(nk.UnsupportedError) as caught, engine.plugging_in():
        require(target, parameters)
    assert complaint in str(caught.value) and "tried with Test 1.0 and 1.2" in str(caught.value)
