"""The environment variables. Each is read when a kernel is resolved, never at import."""

import os
from pathlib import Path

import platformdirs

GATED = ("mm_fp4", "attention")  # the ops with a kernel that never ran on its hardware


def cache_dir() -> Path:
    """The writable cache."""
    chosen = os.environ.get("NVRTC_KERNELS_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("nvrtc_kernels")


def read_only_caches() -> list[Path]:
    return [
        Path(part).expanduser() for part in os.environ.get("NVRTC_KERNELS_CACHE_PATH", "").split(os.pathsep) if part
    ]


def jit_allowed() -> bool:
    value = os.environ.get("NVRTC_KERNELS_JIT", "").strip().lower()
    if value in ("", "1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"NVRTC_KERNELS_JIT must be 0 or 1, not {value!r}")


def forced_arch() -> str | None:
    """An older architecture to plan for and run as PTX."""
    return os.environ.get("NVRTC_KERNELS_ARCH", "").strip() or None


def record_file() -> Path | None:
    """Where to note the kernels that this process uses."""
    chosen = os.environ.get("NVRTC_KERNELS_RECORD")
    return Path(chosen).expanduser() if chosen else None


def unvalidated() -> set[str]:
    """The ops whose untried kernels the user wants without a validation."""
    names = {part.strip() for part in os.environ.get("NVRTC_KERNELS_UNVALIDATED", "").lower().split(",")} - {""}
    if unknown := sorted(names - set(GATED)):
        raise ValueError(f"NVRTC_KERNELS_UNVALIDATED must list some of {','.join(GATED)}, not {unknown[0]!r}")
    return names
