"""CUDA source -> cubin, through NVRTC. Never touches the driver."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cuda.bindings import nvrtc

from ..errors import CompileError
from .target import Target

# Part of every cache key. It is a constant so that a cache hit need not load NVRTC to ask.
NVRTC_MAJOR = 13
INSTALL_FIX = "pip install --force-reinstall 'nvidia-cuda-nvrtc>=13.0.88,<14'"
WITH_PDL = "--define-macro=NVRTC_KERNELS_PDL"  # the option of a user's kernel that is launched so
_MOST_EXCERPTS = 5


@dataclass(frozen=True)
class Compiled:
    image: bytes
    log: str  # holds the assembler's report of registers and spills
    nvrtc_version: str


def options_for(target: Target) -> tuple[str, ...]:
    # Without --no-cache, NVRTC opens the driver to look in the driver's own cache.
    return (f"--gpu-architecture={target.compile_arch}", "--std=c++20", "--no-cache", "--ptxas-options=--verbose")


def nvrtc_version() -> str:
    """Loads NVRTC, or says how to get it."""
    try:
        major, minor = _ok(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError) as error:
        raise CompileError(f"cannot load NVRTC ({error}). Fix: {INSTALL_FIX}") from error
    if major != NVRTC_MAJOR:
        raise CompileError(f"found NVRTC {major}.{minor}, but kernels need version {NVRTC_MAJOR}. Fix: {INSTALL_FIX}")
    return f"{major}.{minor}"


def compile_source(source: str, name: str, target: Target, more_options: Sequence[str] = ()) -> Compiled:
    version = nvrtc_version()
    options = [os.fsencode(option) for option in (*options_for(target), *more_options)]
    (program,) = _ok(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = (
            _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            .rstrip(b"\0")
            .decode(errors="replace")
        )
        if status:
            raise CompileError(f"{name} does not compile for {target.arch} ({status.name}):\n{_annotate(log, source)}")
        ptx = partial(_read, program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        if target.ptx:
            image, entry_point = ptx(), f".entry {name}("
        else:
            image, entry_point = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), f".text.{name}\0"
        if entry_point.encode() not in image:
            raise CompileError(f'the source defines no extern "C" __global__ function named {name}')
        if WITH_PDL in more_options and b"griddepcontrol.wait" not in ptx():
            raise CompileError(f"{name} is launched with PDL, but never waits for the kernel before it")
        return Compiled(image, log, version)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _ok(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(_ok(get_size(program))[0])
    _ok(get_bytes(program, buffer))
    return bytes(buffer)


def _annotate(log: str, source: str) -> str:
    """NVRTC's log, with numbered lines of the rendered source under each of the first errors."""
    lines, shown, report = source.splitlines(), 0, []
    for entry in log.splitlines():
        report.append(entry)
        if (match := re.search(r"\.cu\((\d+)\): (catastrophic )?error", entry)) and shown < _MOST_EXCERPTS:
            at, shown = int(match[1]), shown + 1
            for number in range(max(1, at - 2), min(len(lines), at + 2) + 1):
                report.append(f"{'>' if number == at else ' '} {number:5} | {lines[number - 1]}")
    if "nvrtc-builtins" in log:
        report.append(f"NVRTC's builtins library is missing. Fix: {INSTALL_FIX}")
    return "\n".join(report)
