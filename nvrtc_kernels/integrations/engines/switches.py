"""The plugins' environment variables. An engine imports this at every start, so it imports nothing heavy."""

from ...variables import choices, flag

ENABLE, WEIGHT_ONLY = "NVRTC_KERNELS_ENABLE", "NVRTC_KERNELS_WEIGHT_ONLY"
FP8_ACTIVATIONS = "NVRTC_KERNELS_FP8_ACTIVATIONS"
PARTS = ("linear", "moe", "attention", "step")


def enabled_parts() -> set[str]:
    return choices(ENABLE, PARTS)


def weight_only() -> bool:
    """Whether the user wants our kernels even where the GPU could multiply FP8 or FP4 activations."""
    return flag(WEIGHT_ONLY, False)


def fp8_activations() -> bool:
    """Whether the user wants FP8 activations for weights that get none by default, such as four-bit ones."""
    return flag(FP8_ACTIVATIONS, False)


def check_switches() -> None:
    """At an engine's start, so that a bad value fails before a model is read."""
    if all((weight_only(), fp8_activations())):
        raise ValueError(
            f"{WEIGHT_ONLY}=1 keeps activations in 16 bits, but {FP8_ACTIVATIONS}=1 asks for FP8; unset one"
        )
