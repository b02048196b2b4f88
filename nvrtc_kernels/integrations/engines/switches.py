"""The plugins' environment variables. An engine imports this at every start, so it imports nothing heavy."""

import os

ENABLE, WEIGHT_ONLY = "NVRTC_KERNELS_ENABLE", "NVRTC_KERNELS_WEIGHT_ONLY"
PARTS = ("linear", "moe", "attention")


def enabled_parts() -> set[str]:
    names = {part.strip() for part in os.environ.get(ENABLE, "").lower().split(",")} - {""}
    if unknown := sorted(names - set(PARTS)):
        raise ValueError(f"{ENABLE} must list some of {','.join(PARTS)}, not {unknown[0]!r}")
    return names


def weight_only() -> bool:
    """Whether the user wants our kernels even where the GPU could multiply FP8 or FP4 activations."""
    value = os.environ.get(WEIGHT_ONLY, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{WEIGHT_ONLY} must be 0 or 1, not {value!r}")
    return value in ("1", "true", "yes", "on")
