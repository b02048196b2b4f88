"""Runs a linear kernel's rendered source on the CPU under AddressSanitizer.

Only templates/ptx/ and CUDA's built-ins are replaced, by the files in host/. That tests a kernel's indexing and
synchronisation, not our reading of the instructions.
"""

import os
import subprocess
from pathlib import Path

import torch

from nvrtc_kernels.jit.render import render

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


class HostKernel:
    def __init__(self, variant, folder, edit=lambda source: source):
        self.variant, self.folder = variant, folder
        source = edit(render(variant.program, HOST))
        (folder / "kernel.cpp").write_text(f'#include "cuda.h"\n{source}\n#include "main.h"\n')
        maps = "x_map, " * bool(variant.x_box) + "y_map, " * bool(variant.y_box)
        command = ["g++", *FLAGS, f"-I{HOST}", f"-DCALL={variant.program.name}({maps}op)", "kernel.cpp", "-o", "kernel"]
        subprocess.run(command, cwd=folder, check=True)

    def __call__(self, x, w, bias, out):
        biases = {"float_bias": None, "narrow_bias": None}
        biases["float_bias" if bias.dtype == torch.float32 else "narrow_bias"] = bias
        for name, tensor in {"tiles": w._tiles, "scales": w._scales, "x": x, "y": out, **biases}.items():
            (self.folder / name).unlink(missing_ok=True)
            if tensor is not None:
                (self.folder / name).write_bytes(span(tensor).view(torch.uint8).numpy().tobytes())
        variant, program = self.variant, self.variant.program
        cluster = program.params.get("cluster", program.params.get("split", 1))
        numbers = [variant.blocks(len(x)), program.threads, cluster, program.shared_bytes, len(x), x.stride(0)]
        numbers += [out.stride(0), min(len(x), variant.x_box), variant.y_box]
        done = subprocess.run(
            [self.folder / "kernel", self.folder, *map(str, numbers)],
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        if done.returncode:
            raise KernelFault(done.stderr)
        span(out).copy_(torch.frombuffer(bytearray((self.folder / "y").read_bytes()), dtype=out.dtype))
        return out


def span(tensor):
    """The memory from a tensor's first element to its last."""
    length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length,), (1,))
