"""Time to a new shape's first result, from an empty cache and from a warm one, and the cost of packing."""

import os
import subprocess
import sys
import tempfile
import time

import torch

from nvrtc_kernels import linear, pack_weight, quantize, stats


def first_result(n: int, k: int, rows: int) -> None:
    w = pack_weight(*quantize(torch.randn(n, k, device="cuda")))
    x = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    linear(x, w)
    torch.cuda.synchronize()
    print(f"{n} x {k}, M = {rows}: first result after {time.perf_counter() - start:.3f} s, {stats().compiles} compiled")


def packing(n: int = 248320, k: int = 5120) -> None:
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(0, 127, (n, k // 16), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    pack_weight(codes, scales, 1.0)
    torch.cuda.synchronize()
    size, extra = codes.nbytes + scales.nbytes, torch.cuda.max_memory_allocated() - before
    print(f"packing {size / 1e6:.0f} MB: {time.perf_counter() - start:.2f} s, {extra / size:.2f}x its size at the peak")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        first_result(*map(int, sys.argv[1:]))
    else:
        packing()
        with tempfile.TemporaryDirectory() as cache:
            for case in ["34816 5120 16"] * 2 + ["5120 17408 1024"] * 2:
                env = os.environ | {"NVRTC_KERNELS_CACHE_DIR": cache}
                subprocess.run([sys.executable, __file__, *case.split()], env=env, check=True)
