"""Runs every kernel family under compute-sanitizer's tools. Needs a GPU and the CUDA toolkit."""

import os
import subprocess
import sys

TOOLS = ("memcheck", "racecheck", "synccheck")
LAYERS = [(1352, 672, "nvfp4"), (41, 4112, "fp8"), (1352, 672, "fp8_block"), (200, 672, "mxfp4")]


def exercise():
    import torch
    from oracle import assert_rounded, random_weight

    import nvrtc_kernels as nk

    for n, k, format in LAYERS:
        stored, bias = random_weight(n, k, format), torch.randn(n)
        w = stored.pack(torch.float16).to("cuda")
        for m, invariant in ((3, False), (13, False), (19, False), (40, False), (1100, False), (40, True)):
            x = torch.randn(m, k, dtype=torch.float16)
            assert_rounded(nk.linear(x.cuda(), w, bias.cuda(), batch_invariant=invariant).cpu(), stored.linear(x, bias))


def main(script):
    # Without torch's caching allocator each tensor is its own allocation, whose bounds the tools know.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # cuda-python asks the driver for functions newer than it, which would count as API errors.
    command = ["--report-api-errors=no", "--error-exitcode=1", "--print-limit=5", sys.executable, script, "exercise"]
    runs = {tool: subprocess.Popen(["compute-sanitizer", f"--tool={tool}", *command], env=env) for tool in TOOLS}
    failed = [tool for tool, run in runs.items() if run.wait()]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    exercise() if sys.argv[1:] == ["exercise"] else main(__file__)
