"""The CUDA driver: one error check, and each device's context and target."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from ..errors import DriverError, UnsupportedError
from .compiler import NVRTC_MAJOR
from .target import Target, narrow, target_of


class NoDriverError(UnsupportedError):
    """This machine has no NVIDIA driver at all."""


def check(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a driver call that succeeded."""
    if result[0]:
        raise DriverError(f"cannot {doing}: {result[0].name}")
    return result[1] if len(result) > 1 else None


def gpu_count() -> int:
    """Opens the driver, or says why it cannot serve."""
    try:
        status = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise NoDriverError("no NVIDIA driver is installed") from error
    if status[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    check(status, "initialise the CUDA driver")
    if (version := cuda_version())[0] < NVRTC_MAJOR:
        raise UnsupportedError(
            f"the driver supports CUDA {version[0]}.{version[1]}, but kernels are built with CUDA {NVRTC_MAJOR}; "
            "install NVIDIA driver 580 or later"
        )
    return int(check(cu.cuDeviceGetCount(), "count the GPUs"))


def cuda_version() -> tuple[int, int]:
    version = check(cu.cuDriverGetVersion(), "read the driver's version")
    return version // 1000, version % 1000 // 10


def _device(index: int) -> Any:
    gpu_count()
    return check(cu.cuDeviceGet(index), f"open GPU {index}")


def device_name(index: int) -> str:
    return str(check(cu.cuDeviceGetName(256, _device(index)), f"query GPU {index}").split(b"\0")[0].decode())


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


def device_target(index: int) -> Target:
    device = _device(index)

    def attribute(name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(which, device), f"query GPU {index}"))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if capability < 75:
        raise UnsupportedError(f"GPU {index} is sm_{capability}; kernels need sm_75 (Turing) or later")
    sms, shared_bytes = attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return narrow(target_of(capability, sms, shared_bytes))


def local_targets() -> list[Target]:
    """One for each kind of GPU in this machine."""
    try:
        count = gpu_count()
    except UnsupportedError as error:
        raise ValueError(f"{error}, so name the GPU to plan for, such as h100") from error
    if not count:
        raise ValueError("this machine has no GPU, so name the one to plan for, such as h100")
    return list(dict.fromkeys(device_target(index) for index in range(count)))


def current_target() -> Target:
    """The target of torch's current GPU."""
    import torch

    if not torch.cuda.is_available():
        raise ValueError("torch sees no GPU here, so name the one to plan for, such as h100")
    return device_target(torch.cuda.current_device())
