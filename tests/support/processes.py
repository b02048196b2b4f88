"""Real processes for the tests of the cache and the command."""

import os
import subprocess
import sys

from tests.support.paths import ROOT

# What a child script can use. `program(n)` is a tiny kernel whose image holds the number n.
PRELUDE = """
import os, signal, struct, sys, time
from nvrtc_kernels.jit import cache, compiler, files
from nvrtc_kernels.jit.program import Program
from nvrtc_kernels.jit.stats import stats
from nvrtc_kernels.jit.target import gpu_target

def program(n=0, gpu="h100"):
    source = '__device__ int mark[] = {0x7A7A7A7A, ${ n }}; extern "C" __global__ void tiny(int* y) { *y = mark[*y]; }'
    return Program("tiny", f"n{n}", source, {"n": n}, gpu_target(gpu), ("P",), 1, inline=True)

def get(n=0):
    entry, compiled = cache.Slot(program(n)).serve(None)
    assert entry.image.startswith(b"\\x7fELF") and struct.pack("<ii", 0x7A7A7A7A, n) in entry.image
    return compiled
"""
helpers = {}
exec(PRELUDE, helpers)
program, get = helpers["program"], helpers["get"]


def start(script, **env):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(
        [sys.executable, "-u", "-c", PRELUDE + script],
        env=os.environ | {"PYTHONPATH": path} | env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=240)
    assert process.returncode == 0, err
    return out.strip(), err


def run(script, **env):
    return finish(start(script, **env))[0]


def entries(root):
    return sorted(root.glob("*/*/*.cubin"))
