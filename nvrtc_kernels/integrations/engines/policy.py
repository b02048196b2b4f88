"""The engine rule, for this process's GPU and switches."""

from functools import cache

import torch

from ...checkpoints.algorithms import Algorithm
from ...jit.driver import device_target
from ...jit.settings import forced_arch
from ...warmup.engine_rule import Situation
from .engine import Engine
from .switches import fp8_activations, weight_only

MIN_CAPABILITY = 75


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def capability() -> int:
    """0 without a GPU. The engine uses a new GPU's tensor cores, even where our kernels are Ampere's."""
    return _capability(torch.cuda.current_device(), forced_arch()) if torch.cuda.is_available() else 0


@cache  # every call of attention asks
def _capability(device: int, forced: str | None) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return device_target(device).capability if forced else 10 * major + minor


def situation(engine: Engine) -> Situation:
    return Situation(capability(), weight_only(), fp8_activations(), engine.is_deterministic(), engine.strict_switch())


def reason_to_leave(engine: Engine, algorithm: Algorithm) -> str | None:
    accelerator = torch.accelerator.current_accelerator()
    if torch.version.hip or (accelerator and accelerator.type != "cuda"):
        return "our kernels need an NVIDIA GPU"
    return situation(engine).reason_to_leave(algorithm)


def reason_to_leave_experts(unsupported: dict[str, object]) -> str | None:
    """From features, each with whether the layer uses it."""
    return next((f"our experts do not support {feature}" for feature, used in unsupported.items() if used), None)
