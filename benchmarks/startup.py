"""Time to a new shape's first result, with an empty cache and a warm one, and the memory of packing and attention."""

import os
import subprocess
import sys
import tempfile
import time

import torch

from nvrtc_kernels import flash_attn_with_kvcache, linear, pack_weight, quantize, stats


def first_result(n: int, k: int, rows: int) -> None:
    w = pack_weight(*quantize(torch.randn(n, k, device="cuda")))
    x = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    linear(x, w)
    torch.cuda.synchronize()
    print(f"{n} x {k}, M = {rows}: first result after {time.perf_counter() - start:.3f} s, {stats().compiles} compiled")


def first_attention(queries: int, head_dim: int, value_dim: int) -> None:
    for keys in (8192, 65536):
        shapes = (1, queries or keys, 32, head_dim), (1, keys, 8, head_dim), (1, keys, 8, value_dim)
        q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        size = flash_attn_with_kvcache(q, k, v, causal=True).nbytes
        torch.cuda.synchronize()
        seconds, extra = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before - size
        print(f"attention {list(q.shape)} over {keys} keys: {seconds:.2f} s, {extra} bytes beside the output")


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
        {"linear": first_result, "attention": first_attention}[sys.argv[1]](*map(int, sys.argv[2:]))
    else:
        packing()
        with tempfile.TemporaryDirectory() as cache:
            cases = ["linear 34816 5120 16"] * 2 + ["linear 5120 17408 1024"] * 2
            for case in [*cases, "attention 0 192 128", "attention 0 256 256", "attention 1 128 128"]:
                env = os.environ | {"NVRTC_KERNELS_CACHE_DIR": cache}
                subprocess.run([sys.executable, __file__, *case.split()], env=env, check=True)
