"""The environment variables. Each is read when a kernel is resolved, never at import."""

import os
from pathlib import Path

import platformdirs

from ..variables import choices, flag
from .files import user_path

GATED = ("mm_fp4", "attention", "fp8", "tma")  # the kernels that never ran on their hardware
_HOMELESS = Path(os.devnull, "no-home-folder")


def cache_dir() -> Path:
    """The writable cache. A user with no home folder gets one that is empty and that nobody can write."""
    if chosen := os.environ.get("NVRTC_KERNELS_CACHE_DIR"):
        return user_path(chosen, "NVRTC_KERNELS_CACHE_DIR")
    try:
        usual = platformdirs.user_cache_path("nvrtc_kernels")
    except RuntimeError:
        return _HOMELESS
    return usual if usual.is_absolute() else _HOMELESS


def read_only_caches() -> list[Path]:
    parts = os.environ.get("NVRTC_KERNELS_CACHE_PATH", "").split(os.pathsep)
    return [user_path(part, "NVRTC_KERNELS_CACHE_PATH") for part in parts if part]


def caches() -> list[Path]:
    """In the order of a lookup."""
    return [cache_dir(), *read_only_caches()]


def tuned() -> bool:
    """Whether calls follow a tuning table."""
    return flag("NVRTC_KERNELS_TUNED", True)


def jit_allowed() -> bool:
    return flag("NVRTC_KERNELS_JIT", True)


def forced_arch() -> str | None:
    """An older architecture to plan for and run as PTX."""
    return os.environ.get("NVRTC_KERNELS_ARCH", "").strip() or None


def record_file() -> Path | None:
    """Where to note the kernels that this process uses."""
    chosen = os.environ.get("NVRTC_KERNELS_RECORD")
    return user_path(chosen, "NVRTC_KERNELS_RECORD") if chosen else None


def unvalidated() -> set[str]:
    """The untried kernels that the user wants without a validation."""
    return choices("NVRTC_KERNELS_UNVALIDATED", GATED)
