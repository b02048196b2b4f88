"""The plugins' environment variables. An engine imports this at every start, so it imports nothing heavy."""

from ...variables import choices, flag

ENABLE, WEIGHT_ONLY = "NVRTC_KERNELS_ENABLE", "NVRTC_KERNELS_WEIGHT_ONLY"
PARTS = ("linear", "moe", "attention")


def enabled_parts() -> set[str]:
    return choices(ENABLE, PARTS)


def weight_only() -> bool:
    """Whether the user wants our kernels even where the GPU could multiply FP8 or FP4 activations."""
    return flag(WEIGHT_ONLY, False)
