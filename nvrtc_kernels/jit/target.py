"""What a plan may know about a GPU. Named GPUs let a machine without one build the same kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ..errors import UnsupportedError
from . import settings

# The most shared memory that one block can opt in to.
SHARED_BYTES = {
    "sm_75": 65_536,
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_87": 166_912,
    "sm_89": 101_376,
    "sm_90a": 232_448,
    "sm_100a": 232_448,
    "sm_103a": 232_448,
    "sm_110a": 232_448,
    "sm_120a": 101_376,
    "sm_121a": 101_376,
}

# Name -> architecture and SM count.
GPUS = {
    "t4": ("sm_75", 40),
    "a100": ("sm_80", 108),
    "a10": ("sm_86", 72),
    "rtx3090": ("sm_86", 82),
    "l4": ("sm_89", 58),
    "l40s": ("sm_89", 142),
    "rtx4090": ("sm_89", 128),
    "h100": ("sm_90a", 132),
    "h100-pcie": ("sm_90a", 114),
    "h200": ("sm_90a", 132),
    "h800": ("sm_90a", 132),
    "h20": ("sm_90a", 78),
    "b200": ("sm_100a", 148),
    "gb200": ("sm_100a", 152),
    "b300": ("sm_103a", 148),
    "rtx5090": ("sm_120a", 170),
    "rtx-pro-6000": ("sm_120a", 188),
    "gb10": ("sm_121a", 48),
}


@dataclass(frozen=True)
class Capabilities:
    """What a plan may use."""

    bf16: bool
    cp_async: bool
    fp8_mma: bool
    tma: bool
    clusters: bool
    pdl: bool
    wgmma: bool


@cache
def _capabilities(arch: str, tma: bool = False) -> Capabilities:
    number, hopper = int(arch[3:].rstrip("a")), arch == "sm_90a"
    tma |= hopper
    return Capabilities(number >= 80, number >= 80, number >= 89, tma, tma, tma, hopper)


@dataclass(frozen=True)
class Target:
    arch: str
    sms: int
    shared_bytes: int
    ptx: bool = False  # build PTX, for a newer GPU than `arch` to run

    def __post_init__(self) -> None:
        if not isinstance(self.arch, str) or not re.fullmatch(r"sm_[0-9]{2,3}a?", self.arch) or self.capability < 75:
            raise ValueError(f"arch must be sm_75 or later, not {self.arch!r}")
        for name, value, low, high in (("sms", self.sms, 1, 4096), ("shared_bytes", self.shared_bytes, 65_536, 2**20)):
            if type(value) is not int or not low <= value <= high:
                raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
        if not isinstance(self.ptx, bool):
            raise ValueError(f"ptx must be true or false, not {self.ptx!r}")

    @property
    def capability(self) -> int:
        """Compute capability as one number: 86 for sm_86, 120 for sm_120a."""
        return int(self.arch[3:].rstrip("a"))

    @property
    def has(self) -> Capabilities:
        return _capabilities(self.arch)

    @property
    def plain(self) -> "Target":
        """As specs and tables name it, whatever its gates say."""
        return Target(self.arch, self.sms, self.shared_bytes, self.ptx)

    @property
    def name(self) -> str:
        """The known GPUs that it stands for, such as h100/h200/h800, or else its architecture and SMs."""
        return "/".join(name for name in GPUS if gpu_target(name) == self.plain) or f"{self.arch} ({self.sms} SMs)"

    @property
    def compile_arch(self) -> str:
        return self.arch.replace("sm_", "compute_") if self.ptx else self.arch

    @property
    def tested(self) -> str:
        """Where code for this architecture has run."""
        if self.arch == "sm_90a":
            return "ran on this architecture"
        if self.arch in ("sm_75", "sm_80", "sm_86", "sm_89"):
            return "never ran on this architecture; ran as PTX on Hopper"
        return "never ran on this architecture; only compiled"


class TmaTarget(Target):
    """A Blackwell GPU whose plans use its TMA, clusters and PDL, as Hopper's do. Those of a plain target use none."""

    @property
    def has(self) -> Capabilities:
        return _capabilities(self.arch, tma=True)

    @property
    def tested(self) -> str:
        return "never ran on this architecture; ran on Hopper with this GPU's limits"


def arch_name(capability: int) -> str:
    # From Hopper on, the tensor-core instructions assemble only for the "a" targets.
    return f"sm_{capability}{'a' if capability >= 90 else ''}"


def parse_arch(text: str) -> str:
    """The canonical name of an architecture that a user typed: sm_90, SM90 and sm_90a are all sm_90a."""
    match = re.fullmatch(r"sm_?([0-9]{2,3})a?", text.strip().lower())
    if not match or (arch := arch_name(int(match[1]))) not in SHARED_BYTES:
        raise ValueError(f"unknown architecture {text!r}; known: {', '.join(SHARED_BYTES)}")
    return arch


def gpu_target(name: str) -> Target:
    if (known := GPUS.get(name.strip().lower())) is None:
        raise ValueError(f"unknown GPU {name!r}; known: {', '.join(GPUS)}")
    arch, sms = known
    return Target(arch, sms, SHARED_BYTES[arch])


def arch_targets(text: str, sms: Sequence[int] = ()) -> list[Target]:
    """Every known GPU of an architecture, and those with the other SM counts."""
    arch = parse_arch(text)
    counts = dict.fromkeys([count for known, count in GPUS.values() if known == arch] + list(sms))
    if not counts:
        raise ValueError(f"no GPU of architecture {arch} is known by name, so give its SM count (--sms)")
    return [Target(arch, count, SHARED_BYTES[arch]) for count in counts]


def target_of(capability: int, sms: int, shared_bytes: int) -> Target:
    """An architecture that we do not know gets Ampere's kernels as PTX, which its driver assembles."""
    if (arch := arch_name(capability)) in SHARED_BYTES:
        return Target(arch, sms, shared_bytes)
    arch = "sm_80" if shared_bytes >= SHARED_BYTES["sm_80"] else "sm_86"
    return Target(arch, sms, min(shared_bytes, SHARED_BYTES[arch]), ptx=True)


def narrow(target: Target) -> Target:
    """What a process on this GPU plans for, given NVRTC_KERNELS_ARCH."""
    if (forced := settings.forced_arch()) is None:
        return target
    try:
        arch = parse_arch(forced)
    except ValueError as error:
        raise ValueError(f"NVRTC_KERNELS_ARCH: {error}") from None
    if arch == target.arch:
        return target
    older = Target(arch, target.sms, min(target.shared_bytes, SHARED_BYTES[arch]), ptx=True)
    if older.capability > min(target.capability, 89):  # PTX for an "a" target runs on that architecture alone
        raise UnsupportedError(f"NVRTC_KERNELS_ARCH={forced}: code for {arch} cannot run on a GPU of {target.arch}")
    return older
