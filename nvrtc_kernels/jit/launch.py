"""A program loaded on one device, and the cheapest way to launch it."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from ..errors import DriverError
from . import driver
from .cache import Slot
from .program import Program
from .request import Request

_current_context = cu.cuCtxGetCurrent
_launch = cu.cuLaunchKernelEx


class Kernel:
    """Loading is safe during graph capture; launching is safe from any thread."""

    def __init__(self, program: Program, device: int, request: Request | None = None) -> None:
        self.program = program
        self._device = device
        self._context = int(driver.primary_context(device))
        self._pack = struct.Struct("".join(program.codes)).pack_into
        self._thread = threading.local()
        if request:
            request.record()
        slot = Slot(program)
        stored, compiled = slot.serve(request)
        try:
            self._function = self._load(stored.image)
        except DriverError:
            if compiled:
                raise
            # A stored image that this driver refuses is a miss.
            self._function = self._load(slot.serve(request, refused=True)[0].image)

    def _load(self, image: bytes) -> Any:
        name = self.program.name
        with driver.current(self._device):
            module = driver.check(cu.cuModuleLoadData(image), f"load {name}")
            function = driver.check(cu.cuModuleGetFunction(module, name.encode()), f"find {name}")
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.check(
                cu.cuFuncSetAttribute(function, limit, self.program.shared_bytes), f"reserve shared memory for {name}"
            )
            if self.program.inline:
                self._check_arguments(function)
        return function

    def _check_arguments(self, function: Any) -> None:
        """The driver copies as many bytes as the kernel declares, whatever the caller meant."""
        declared: list[int] = []
        while not (info := cu.cuFuncGetParamInfo(function, len(declared)))[0]:
            declared.append(info[2])
        if declared != (passed := [struct.calcsize(code) for code in self.program.codes]):
            raise TypeError(
                f"{self.program.name} takes parameters of {declared} bytes, but its arguments have {passed}"
            )

    def launch(self, grid: int | tuple[int, int, int], stream: int, arguments: Sequence[object]) -> None:
        """Queues the grid on the raw stream handle. Pointers are given as integers."""
        try:
            call = self._thread.call
        except AttributeError:
            call = self._thread.call = _Call(self.program)
        config = call.config
        if isinstance(grid, int):
            config.gridDimX = grid
        else:
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
        if stream != call.stream:
            config.hStream = cu.CUstream(stream)
            call.stream = stream
        self._pack(call.buffer, 0, *arguments)
        if int(_current_context()[1]) == self._context:
            result = _launch(config, self._function, call.address, 0)
        else:
            with driver.current(self._device):
                result = _launch(config, self._function, call.address, 0)
        if result[0]:
            driver.check(result, f"launch {self.program.name}")


class _Call:
    """One thread's launch config and argument buffer, kept between launches."""

    __slots__ = ("address", "buffer", "config", "pointers", "stream")

    def __init__(self, program: Program) -> None:
        codes = program.codes
        self.buffer = ctypes.create_string_buffer(struct.calcsize("".join(codes)))
        offsets = [struct.calcsize("".join(codes[: i + 1])) - struct.calcsize(code) for i, code in enumerate(codes)]
        self.pointers = (ctypes.c_void_p * len(codes))(*(ctypes.addressof(self.buffer) + at for at in offsets))
        self.address = ctypes.addressof(self.pointers)
        self.stream: int | None = None
        config = self.config = cu.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = 1
        config.blockDimX, config.blockDimY, config.blockDimZ = program.block or (program.threads, 1, 1)
        config.sharedMemBytes = program.shared_bytes
        if program.pdl:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
