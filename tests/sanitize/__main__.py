"""Runs ops' kernels under compute-sanitizer's tools: python -m tests.sanitize [OP ...]. Needs the CUDA toolkit."""

import os
import subprocess
import sys

OPS = ("linear", "mm_fp4", "moe", "attention", "rms_norm", "step")
TOOLS = ("memcheck", "racecheck", "synccheck")
STAND_INS = "from tests.sanitize import use_stand_ins; use_stand_ins(); "


def failures(op):
    # Without torch's caching allocator each tensor is its own allocation, whose bounds the tools know.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # cuda-python asks the driver for functions newer than it, which would count as API errors.
    options = ["--report-api-errors=no", "--error-exitcode=1", "--print-limit=5"]
    runs = {}
    for tool in TOOLS:
        script = STAND_INS * (tool == "racecheck") + f"from tests.sanitize.{op} import exercise; exercise()"
        command = ["compute-sanitizer", f"--tool={tool}", *options, sys.executable, "-c", script]
        runs[tool] = subprocess.Popen(command, env=env)
    return [f"{tool} of {op}" for tool, run in runs.items() if run.wait()]


failed = [failure for op in sys.argv[1:] or OPS for failure in failures(op)]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
