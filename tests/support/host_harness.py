"""Runs the kernels' rendered source on the CPU under AddressSanitizer.

Only templates/ptx/ and CUDA's built-ins are replaced, by the files in host/. That tests a kernel's indexing and
synchronisation, not our reading of the instructions. Inside `host_gpu`, an op's real runner takes CPU tensors.

A kernel that is launched with PDL fails if, before its wait, it touches memory that earlier kernels may still be
writing. For the first launch that is all memory. For a later one it is what its predecessor changed, and also what was
unsettled for the predecessor, if that one let it start before its own wait.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nvrtc_kernels.jit import driver, tensor_map
from nvrtc_kernels.jit.launch import Kernel
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.jit.target import SHARED_BYTES, Target
from nvrtc_kernels.ops.arguments import span_bytes
from tests.support.hopper_harness import STAND_INS

HOST = Path(__file__).parent / "host"
FLAGS = [
    "-std=c++20",
    "-O1",
    "-w",
    "-fno-strict-aliasing",
    "-fsanitize=address,alignment,bounds",
    "-fno-sanitize-recover",
]


class KernelFault(Exception):
    pass


@contextlib.contextmanager
def host_gpu(arch, folder, *, sms=2, edit=lambda source: source):
    """Makes every device a small GPU of this architecture. A kernel sees the tensors whose address was taken."""
    tensors, data_ptr = {}, torch.Tensor.data_ptr

    unsettled = [(0, 2**64)]

    def note_address(tensor):
        if tensor.numel():
            tensors[data_ptr(tensor), span_bytes(tensor)] = tensor
        return data_ptr(tensor)

    def load(kernel, program, device, request=None):
        kernel.program, kernel.binary = program, build(program, folder, edit)

    def launch(kernel, grid, stream, arguments):
        before = list(unsettled) if kernel.program.pdl else []
        changed, triggered_early = run(kernel, grid, arguments, merged(tensors), before)
        unsettled[:] = changed + before * triggered_early

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "data_ptr", note_address)
        patch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0))
        patch.setattr(driver, "device_target", lambda device: Target(arch, sms, SHARED_BYTES[arch]))
        patch.setattr(driver, "device_name", lambda device: "the host harness")
        patch.setattr(tensor_map, "encode", encode_map)
        patch.setattr(tensor_map, "_within", lambda _, encoded: encoded)  # the stand-in's maps have other bits
        patch.setattr(Kernel, "__init__", load)
        patch.setattr(Kernel, "launch", launch)
        try:
            yield
        finally:
            tensor_map.matrix_map.cache_clear()
            tensor_map.tensor_map.cache_clear()


@functools.cache
def common_parts():
    """What every kernel's build shares: cuda.h, precompiled, and the scheduler."""
    folder = tempfile.TemporaryDirectory()
    shutil.copy(HOST / "cuda.h", folder.name)
    for step in (["-x", "c++-header", "cuda.h"], ["-c", HOST / "main.cpp"]):
        subprocess.run(["g++", *FLAGS, *step], cwd=folder.name, check=True)
    return folder


def build(program, folder, edit):
    source = edit(render(program, HOST, STAND_INS))
    folder = folder / hashlib.sha256(source.encode()).hexdigest()[:16]
    if not (folder / "kernel").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "kernel.cpp").write_text(f'#include "cuda.h"\n{source}\n#include "entry.h"\n')
        cluster = re.search(r"__cluster_dims__\(([^,]+)", source)
        names = [f"-DKERNEL={program.name}", f"-DCLUSTER={cluster[1] if cluster else 1}"]
        common = common_parts().name
        inputs = [f"-I{common}", f"-I{HOST}", "kernel.cpp", f"{common}/main.o"]
        subprocess.run(["g++", *FLAGS, *names, *inputs, "-o", "kernel"], cwd=folder, check=True)
    return folder / "kernel"


def run(kernel, grid, arguments, spans, unsettled):
    """Gives the address ranges that the kernel changed, and whether it let the next one start before its wait."""
    program, folder, values, packed = kernel.program, kernel.binary.parent, list(arguments), b""
    for code in program.codes:
        count = len(struct.unpack(code, bytes(struct.calcsize(code))))
        packed += struct.pack(code, *values[:count]).ljust(512, b"\0")
        del values[:count]
    words = struct.unpack(f"{len(packed) // 8}Q", packed)
    spans = [(start, end) for start, end in spans if any(start <= word < end for word in words)]
    (folder / "arguments").write_bytes(packed)
    for index, (start, end) in enumerate(spans):
        (folder / str(index)).write_bytes(ctypes.string_at(start, end - start))
    ranges = [
        f"{index} {max(first, start) - start} {min(last, end) - max(first, start)}"
        for index, (start, end) in enumerate(spans)
        for first, last in unsettled
        if first < end and start < last
    ]
    (folder / "unsettled").write_text("\n".join(ranges))
    numbers = [*((grid, 1, 1) if isinstance(grid, int) else grid), program.threads, program.shared_bytes]
    done = subprocess.run(
        [kernel.binary, folder, *map(str, numbers), *(str(start) for start, _ in spans)],
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    if done.returncode:
        raise KernelFault(done.stderr)
    changed = []
    for index, (start, end) in enumerate(spans):
        old, new = (
            np.frombuffer(ctypes.string_at(start, end - start), np.uint8),
            np.fromfile(folder / str(index), np.uint8),
        )
        ctypes.memmove(start, new.ctypes.data, end - start)
        # AddressSanitizer guards memory in steps of 8 bytes.
        for step in np.unique((start + np.flatnonzero(old != new)) // 8).tolist():
            changed.append((8 * step, 8))
    return [tuple(each) for each in merged(changed, touching=True)], done.stdout == "1"


def encode_map(device, address, sizes, strides, box):
    """Refuses what the driver refuses."""
    assert address % 16 == 0 and all(stride % 8 == 0 and 0 <= stride < 2**39 for stride in strides)
    assert box[0] == 64 and all(1 <= size <= 256 for size in box) and all(1 <= size <= 2**32 for size in sizes)
    ones = (1,) * (5 - len(sizes))
    return struct.pack("P5q5q5i20x", address, *sizes, *ones, 1, *strides, *ones, *box, *ones)


def merged(spans, touching=False):
    """Starts and sizes -> starts and ends. Spans that overlap become one, and so may those that touch."""
    result = []
    for start, size in sorted(spans):
        if result and start < result[-1][1] + touching:
            result[-1][1] = max(result[-1][1], start + size)
        else:
            result.append([start, start + size])
    return result
