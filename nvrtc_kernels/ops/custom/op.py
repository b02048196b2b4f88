"""nk.CustomKernel: a user's template behind the library's cache, checks and launcher."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...jit import driver
from ...jit.files import user_path
from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ..autograd import mark_written
from ..tracing import define_op, is_eager
from .problem import POINTER, SCALARS, CustomProblem, TensorArg, programs

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_INTEGER_LIMITS = {"int32": 2**31, "int64": 2**63}
# Compiled graphs name a kernel by its key.
_kernels: dict[str, "CustomKernel"] = {}


class CustomKernel:
    """`template` is CUDA source in the library's Jinja syntax that defines `extern "C" __global__ void name(...)`.

    `args` gives that function's parameters in order: a TensorArg, "int32", "int64", "float32" or "bool" for each.
    `params` are compiled in, and `options` are NVRTC's. With `pdl`, the kernel may start before the one before it
    ends, and must wait for that itself. Nothing is compiled before the first call or a prewarm.
    """

    def __init__(
        self,
        name: str,
        template: str,
        args: Mapping[str, TensorArg | str],
        *,
        params: Mapping[str, Any] | None = None,
        threads: int | Sequence[int] = 256,
        shared_bytes: int = 0,
        options: Sequence[str] = (),
        include_folders: Sequence[str | os.PathLike[str]] = (),
        pdl: bool = False,
    ) -> None:
        for arg, kind in args.items():
            if not (isinstance(kind.dtype, torch.dtype) if isinstance(kind, TensorArg) else kind in SCALARS):
                raise TypeError(
                    f"argument {arg} must be a TensorArg with a torch dtype, or one of {', '.join(SCALARS)}"
                )
            if arg == "grid" or (isinstance(kind, TensorArg) and kind.align < 1):
                raise ValueError(f"argument {arg}: the name grid is taken, and align must be positive")
        self._tensors = {arg: kind for arg, kind in args.items() if isinstance(kind, TensorArg)}
        if not any(kind.writes for kind in self._tensors.values()):
            raise ValueError("no argument has writes=True, so torch.compile would drop the call")
        self._args = dict(args)
        codes = [POINTER if isinstance(kind, TensorArg) else SCALARS[kind] for kind in args.values()]
        if not isinstance(include_folders, list | tuple):
            raise TypeError(f"include_folders must be a list of paths, not {include_folders!r}")
        folders = [str(user_path(os.fspath(folder), "include_folders").absolute()) for folder in include_folders]
        self._problem = CustomProblem(
            name, template, dict(params or {}), codes, threads, shared_bytes, options, folders, pdl
        )
        self._loaded: dict[int, Kernel] = {}
        self._key = hashlib.sha256(repr((self._problem, self._args)).encode()).hexdigest()
        _kernels.setdefault(self._key, self)

    def __call__(self, *positional: Any, grid: int | Sequence[int], **named: Any) -> None:
        """Checks the arguments and queues the kernel on the current stream. An empty grid launches nothing."""
        values = self._bind(positional, named)
        sizes: list[Any] = [*grid, 1, 1, 1][: max(3, len(grid))] if isinstance(grid, tuple | list) else [grid, 1, 1]
        if is_eager(*(values[arg] for arg in self._tensors)):
            self._launch(values, sizes)
        else:
            reads, writes, integers, floats = ([values[arg] for arg in group] for group in self._groups())
            integers = [int(value) if isinstance(value, bool) else value for value in integers]
            torch.ops.nvrtc_kernels.custom(self._key, [x.detach() for x in reads], writes, integers, floats, sizes)

    def _groups(self) -> tuple[list[str], ...]:
        return (
            [arg for arg, kind in self._tensors.items() if not kind.writes],
            [arg for arg, kind in self._tensors.items() if kind.writes],
            [arg for arg, kind in self._args.items() if kind in ("int32", "int64", "bool")],
            [arg for arg, kind in self._args.items() if kind == "float32"],
        )

    def _bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        name, names = self._problem.name, list(self._args)
        if len(positional) > len(names) or any(arg not in names[len(positional) :] for arg in named):
            raise TypeError(f"{name} takes each of {', '.join(names)} once, and nothing else")
        values = {**dict(zip(names, positional, strict=False)), **named}
        sizes = {arg: value for arg, value in values.items() if arg not in self._tensors}
        for arg, kind in self._tensors.items():
            tensor = values.get(arg)
            if not isinstance(tensor, Tensor) or tensor.dtype != kind.dtype:
                given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise TypeError(f"{arg} must be a tensor of dtype {kind.dtype}, not {given}")
            if kind.shape is not None and not _fits(tensor.shape, kind.shape, sizes):
                expected = [sizes.get(size, size) if isinstance(size, str) else size for size in kind.shape]
                raise ValueError(f"{arg} must have shape {expected}, not {list(tensor.shape)}")
        if missing := [arg for arg in names if arg not in values and arg not in sizes]:
            raise TypeError(f"{name} is missing the argument {missing[0]}")
        return {**sizes, **values}

    def _launch(self, values: Mapping[str, Any], grid: Sequence[int]) -> None:
        device = values[next(iter(self._tensors))].device
        arguments = [_argument(arg, kind, values[arg], device) for arg, kind in self._args.items()]
        if len(grid) != 3 or not all(
            type(size) is int and 0 <= size <= most for size, most in zip(grid, _GRID_LIMITS, strict=True)
        ):
            raise ValueError(f"grid must be up to three integers, from 0 to {_GRID_LIMITS}, not {grid}")
        if device.type != "cuda":
            raise UnsupportedError(f"{self._problem.name} runs only on CUDA tensors, but they are on device {device}")
        if 0 in grid:
            return
        if (kernel := self._loaded.get(device.index)) is None:
            target = driver.device_target(device.index)
            request = Request("custom", self._problem, target)
            kernel = self._loaded[device.index] = Kernel(programs(self._problem, target)[0], device.index, request)
        kernel.launch((grid[0], grid[1], grid[2]), current_stream(device.index), arguments)
        mark_written([values[arg] for arg, kind in self._tensors.items() if kind.writes])


def _fits(shape: Sequence[int], declared: Sequence[int | str | None], sizes: dict[str, Any]) -> bool:
    """Notes in `sizes` the value of each name that it meets first."""
    return len(shape) == len(declared) and all(
        size == (sizes.setdefault(want, size) if isinstance(want, str) else want)
        for size, want in zip(shape, declared, strict=True)
        if want is not None
    )


def _argument(name: str, kind: TensorArg | str, value: Any, device: torch.device) -> int | float:
    if isinstance(kind, TensorArg):
        if value.device != device:
            raise ValueError(f"{name} is on device {value.device}, but the first tensor is on {device}")
        if not value.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but its strides are {value.stride()}")
        if value.data_ptr() % kind.align:
            raise ValueError(f"{name} must be aligned to {kind.align} bytes")
        return int(value.data_ptr())
    if kind == "bool":
        if not isinstance(value, int) or value not in (0, 1):  # a compiled graph passes it as an integer
            raise TypeError(f"{name} must be a bool, not {value!r}")
        return value
    if not isinstance(value, int | float) or (isinstance(value, float) and kind != "float32"):
        raise TypeError(f"{name} must be a number of type {kind}, not {type(value).__name__}")
    if kind != "float32" and not -_INTEGER_LIMITS[kind] <= value < _INTEGER_LIMITS[kind]:
        raise ValueError(f"{name} = {value} does not fit in {kind}")
    return value


def _run(key: str, *lists: list[Any]) -> None:
    kernel, (*groups, grid) = _kernels[key], lists
    values = {
        arg: value
        for args, group in zip(kernel._groups(), groups, strict=True)
        for arg, value in zip(args, group, strict=True)
    }
    kernel._launch(values, grid)


_INPUTS = "str key, Tensor[] reads, Tensor(a!)[] writes, SymInt[] integers, float[] floats, SymInt[] grid"
define_op("custom", f"({_INPUTS}) -> ()", _run, lambda *_: None)
