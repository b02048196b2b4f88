"""The CUDA driver: one error check, and each device's context and target."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from ..errors import DriverError, UnsupportedError
from . import settings
from .compiler import NVRTC_MAJOR
from .target import SHARED_BYTES, Target, arch_name, parse_arch


def check(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a driver call that succeeded."""
    if result[0]:
        raise DriverError(f"cannot {doing}: {result[0].name}")
    return result[1] if len(result) > 1 else None


def _device(index: int) -> Any:
    check(cu.cuInit(0), "initialise the CUDA driver")
    version = check(cu.cuDriverGetVersion(), "read the driver's version")
    if version // 1000 < NVRTC_MAJOR:
        raise UnsupportedError(
            f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}, but kernels are built with CUDA "
            f"{NVRTC_MAJOR}; install NVIDIA driver 580 or later"
        )
    return check(cu.cuDeviceGet(index), f"open GPU {index}")


@cache
def primary_context(index: int) -> Any:
    """The context that torch uses on this device."""
    return check(cu.cuDevicePrimaryCtxRetain(_device(index)), f"open the context of GPU {index}")


@contextlib.contextmanager
def current(index: int) -> Iterator[None]:
    """Makes the device's context current on this thread, which may have another one or none."""
    check(cu.cuCtxPushCurrent(primary_context(index)), f"enter the context of GPU {index}")
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def current_target() -> Target:
    """The target of torch's current GPU."""
    import torch

    if not torch.cuda.is_available():
        raise UnsupportedError("torch sees no GPU here, so name the one to plan for, such as h100")
    return device_target(torch.cuda.current_device())


def device_target(index: int) -> Target:
    """The target of a GPU in this machine, as NVRTC_KERNELS_ARCH narrows it."""
    device = _device(index)

    def attribute(name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(which, device), f"query GPU {index}"))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if capability < 75:
        raise UnsupportedError(f"GPU {index} is sm_{capability}; kernels need sm_75 (Turing) or later")
    own = Target(
        arch_name(capability), attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    )
    if (forced := settings.forced_arch()) is None:
        return own
    try:
        arch = parse_arch(forced)
    except ValueError as error:
        raise ValueError(f"NVRTC_KERNELS_ARCH: {error}") from None
    if arch == own.arch:
        return own
    older = Target(arch, own.sms, min(own.shared_bytes, SHARED_BYTES[arch]), ptx=True)
    if older.capability > min(capability, 89):
        raise UnsupportedError(f"NVRTC_KERNELS_ARCH={forced}: code for {arch} cannot run on GPU {index} ({own.arch})")
    return older
