"""Turns the parts on."""

from ..engines.engine import require
from ..engines.switches import check_switches
from .settings import SGLANG


def plug_in(parts: set[str]) -> None:
    check_switches()
    with SGLANG.plugging_in():
        require("sglang.srt.runtime_context:get_exec")
        if parts & {"linear", "moe"}:
            from . import quantization

            quantization.install(parts)
        if "step" in parts:
            SGLANG.keeps("the work between the matrices", "the part `step` serves only vLLM")
        if "attention" in parts:
            from . import attention

            attention.install()
