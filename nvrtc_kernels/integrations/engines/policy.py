"""Which ModelOpt layers we take from an engine, and which activations they get."""

from dataclasses import dataclass

import torch

from ...jit.driver import current_target
from ...ops.gemm.fp8 import beats_engines
from ...quant.formats import FORMATS
from ...quant.inputs import FP8
from .engine import Engine
from .switches import FP8_ACTIVATIONS, WEIGHT_ONLY, fp8_activations, weight_only

MIN_CAPABILITY = 75


@dataclass(frozen=True)
class Algorithm:
    format: str
    activations: str = ""  # what the checkpoint was calibrated for, unless that is 16 bits
    per_row: bool = False


EXPERT_ALGORITHMS = {
    "NVFP4": Algorithm("nvfp4", "FP4"),
    "W4A16_NVFP4": Algorithm("nvfp4"),
    "FP8": Algorithm("fp8", "FP8"),
}
ALGORITHMS = EXPERT_ALGORITHMS | {
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm("fp8", "FP8", per_row=True),
    "FP8_PB_WO": Algorithm("fp8_block", "FP8"),  # the engines quantise its activations too
}
_NATIVE_FROM = {"FP8": 89, "FP4": 100}  # the first capability with tensor cores for them


def capability() -> int:
    """0 without a GPU."""
    return current_target().capability if torch.cuda.is_available() else 0


def is_native(algorithm: Algorithm) -> bool:
    return bool(algorithm.activations) and capability() >= _NATIVE_FROM[algorithm.activations]


def input_format(engine: Engine, algorithm: Algorithm) -> str | None:
    """Of a layer that we take. Batch-invariant calls keep 16 bits in any case."""
    if weight_only() or engine.is_deterministic() or engine.strict_switch():
        return None
    if beats_engines(FORMATS[algorithm.format], capability()):
        return FP8
    return FP8 if fp8_activations() and capability() >= _NATIVE_FROM["FP8"] else None


def reason_to_leave(engine: Engine, name: str, served: dict[str, Algorithm], group_size: int = 16) -> str | None:
    """Why a layer with this quant_algo stays with the engine, whatever its shape."""
    accelerator = torch.accelerator.current_accelerator()
    if torch.version.hip or (accelerator and accelerator.type != "cuda"):
        return "our kernels need an NVIDIA GPU"
    if (algorithm := served.get(name)) is None:
        return f"the plugin does not serve {name}"
    if algorithm.format == "nvfp4" and group_size != 16:
        return f"its group_size is {group_size}, not 16"
    if algorithm.activations and (switch := engine.strict_switch()):
        return f"{switch} forbids 16-bit activations in place of its {algorithm.activations} ones"
    if not is_native(algorithm) or weight_only():
        return None
    measured = algorithm.activations == "FP8" and capability() == 90
    if measured and input_format(engine, algorithm):
        return None
    switch = FP8_ACTIVATIONS if measured and not engine.is_deterministic() else WEIGHT_ONLY
    return (
        f"this GPU multiplies {algorithm.activations} activations natively, and {engine.name}'s kernels for them are "
        f"faster in prefill ({switch}=1 takes it anyway)"
    )


def reason_to_leave_experts(unsupported: dict[str, object]) -> str | None:
    """From features, each with whether the layer uses it."""
    return next((f"our experts do not support {feature}" for feature, used in unsupported.items() if used), None)
