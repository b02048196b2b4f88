"""vLLM's settings, and turning the parts on."""

import os
from functools import partial

from ... import __version__
from ..engines.engine import Engine, require
from ..engines.switches import ENABLE, WEIGHT_ONLY, weight_only


def _is_deterministic() -> bool:
    from vllm import envs

    return bool(envs.VLLM_BATCH_INVARIANT)


def _strict_switch() -> str | None:
    from vllm import envs

    return "VLLM_STRICT_QUANT_SCHEME" if getattr(envs, "VLLM_STRICT_QUANT_SCHEME", False) else None


VLLM = Engine("vLLM", ("0.32.0", "0.35.0"), _is_deterministic, _strict_switch)


def plug_in(parts: set[str]) -> None:
    weight_only()  # a bad value fails now
    with VLLM.plugging_in():
        require("vllm.envs:VLLM_BATCH_INVARIANT")
        # These key vLLM's compiled graphs, which would otherwise outlive a change of our switches or of our release.
        for name in (ENABLE, WEIGHT_ONLY):
            require("vllm.envs:environment_variables")[name] = partial(_cache_factor, name)
        if parts & {"linear", "moe"}:
            from . import quantization

            quantization.install(parts)
        if "attention" in parts:
            if require("vllm.platforms:current_platform").is_cuda():
                from . import attention

                attention.install()
            else:
                VLLM.keeps("attention", "it does not call NVIDIA's FlashAttention on this platform")


def _cache_factor(name: str) -> str:
    return f"{__version__} {os.environ.get(name, '')}"
