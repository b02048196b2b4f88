"""Time to a new shape's first result, with an empty cache and a warm one, and the memory of packing and attention."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from nvrtc_kernels import flash_attn_with_kvcache, linear, pack_weight, quantize


def cost(call: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and the peak of extra GPU memory in bytes."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before


def first_linear(n: int, k: int, rows: int) -> dict[str, object]:
    w = pack_weight(*quantize(torch.randn(n, k, device="cuda")))
    x = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
    return {"seconds": cost(lambda: linear(x, w))[0]}


def first_attention(queries: int, head_dim: int, value_dim: int) -> dict[str, object]:
    """`queries` of 0 is prefill."""

    def attend(keys: int) -> tuple[float, int]:
        shapes = (1, queries or keys, 32, head_dim), (1, keys, 8, head_dim), (1, keys, 8, value_dim)
        q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        out = q.new_empty(*q.shape[:-1], value_dim)
        return cost(lambda: flash_attn_with_kvcache(q, k, v, causal=True, out=out))

    short, long = attend(8192), attend(65536)
    return {"seconds": short[0], "bytes": [short[1], long[1]]}


def first_results() -> dict[str, object]:
    return {
        "NVFP4 34816 x 5120, 16 rows": first_linear(34816, 5120, 16),
        "NVFP4 5120 x 17408, 1,024 rows": first_linear(5120, 17408, 1024),
        "attention in decode, 128/128": first_attention(1, 128, 128),
        "attention in prefill, 192/128": first_attention(0, 192, 128),
        "attention in prefill, 256/256": first_attention(0, 256, 256),
    }


def packing(n: int = 248320, k: int = 5120) -> dict[str, float]:
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(0, 127, (n, k // 16), dtype=torch.uint8, device="cuda")
    seconds, extra = cost(lambda: pack_weight(codes, scales, 1.0))
    return {"bytes": codes.nbytes + scales.nbytes, "seconds": seconds, "extra": extra}


def measure() -> dict[str, object]:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NVRTC_KERNELS_CACHE_DIR": cache, "NVRTC_KERNELS_CACHE_PATH": ""}
        command = [sys.executable, __file__, "child"]
        runs = {name: json.loads(subprocess.check_output(command, env=env)) for name in ("cold", "warm")}
    return runs | {"packing": packing()}


if __name__ == "__main__":
    print(json.dumps(first_results() if sys.argv[1:] == ["child"] else measure(), indent=2))
