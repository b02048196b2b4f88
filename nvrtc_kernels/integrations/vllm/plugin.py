"""Turns the parts on."""

import os
from functools import partial

from ... import __version__
from ..engines.engine import require
from ..engines.switches import ENABLE, FP8_ACTIVATIONS, WEIGHT_ONLY, check_switches
from .settings import VLLM


def plug_in(parts: set[str]) -> None:
    check_switches()
    with VLLM.plugging_in():
        require("vllm.envs:VLLM_BATCH_INVARIANT")
        # These key vLLM's compiled graphs, which would otherwise outlive a change of our switches or of our release.
        for name in (ENABLE, WEIGHT_ONLY, FP8_ACTIVATIONS):
            require("vllm.envs:environment_variables")[name] = partial(_cache_factor, name)
        if parts & {"linear", "moe"}:
            from . import quantization

            quantization.install(parts)
        if "step" in parts:
            from . import step

            step.install()
        if "attention" in parts:
            if require("vllm.platforms:current_platform").is_cuda():
                from . import attention

                attention.install()
            else:
                VLLM.keeps("attention", "it does not call NVIDIA's FlashAttention on this platform")


def _cache_factor(name: str) -> str:
    return f"{__version__} {os.environ.get(name, '')}"
