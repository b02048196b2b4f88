"""One process's part of the demo. `python -m` prints its result as JSON, for the process that started it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ...errors import KernelError
from ...jit import driver
from ...jit.cache import Slot
from ...jit.stats import stats
from ...jit.target import gpu_target
from ...ops.gemm.plan import bucket_of
from ...ops.gemm.problem import LinearProblem
from ...ops.linear.op import linear
from ...ops.linear.plan import choose_tiling
from ...quant.checkpoint import parse
from ...quant.packed import DTYPE_NAMES, pack_weight

# A one-layer Llama with random weights, as nvidia-modelopt 0.49 exported it in mixed precision.
CHECKPOINT = Path(__file__).with_name("tiny_llama_mixed.safetensors")
_LAYERS = {"mlp.up_proj": "nvfp4", "self_attn.q_proj": "fp8"}
_ROWS = (1, 16)


def run_layers(gpu: str | None) -> dict[str, Any]:
    """On this machine's GPU. For a named one, builds the same kernels and runs the CPU reference in their place."""
    target, device = (gpu_target(gpu), "cpu") if gpu else (driver.current_target(), "cuda")
    dtype = torch.bfloat16 if target.has.bf16 else torch.float16
    tensors, results, before = load_file(CHECKPOINT, device=device), [], stats()
    for name, format in _LAYERS.items():
        prefix = f"model.layers.0.{name}.weight"
        stored = tensors[prefix], tensors[f"{prefix}_scale"], tensors.get(f"{prefix}_scale_2")
        w, dense = pack_weight(*stored, format, dtype=dtype), parse(*stored, format).dequantize().double()
        n, k = w.shape
        for rows in _ROWS:
            x = torch.randn(rows, k, generator=torch.Generator().manual_seed(rows)).to(device, dtype)
            start = time.perf_counter()
            if gpu:
                problem = LinearProblem(n, k, format, DTYPE_NAMES[dtype])
                Slot(choose_tiling(problem, target, bucket_of(rows)).program(problem, target)).obtain()
            y = linear(x, w).cpu()
            seconds, exact = time.perf_counter() - start, (x.double() @ dense.T).cpu()
            error, rounding = (float((result - exact).norm() / exact.norm()) for result in (y, exact.to(dtype)))
            if not error <= 1.1 * rounding:
                raise KernelError(f"{name} at {rows} rows is off by {error:.1e}; rounding explains {rounding:.1e}")
            results.append(
                {"layer": name, "format": format, "n": n, "k": k, "rows": rows, "error": error, "seconds": seconds}
            )
    counts = {"compiles": stats().compiles - before.compiles, "disk_hits": stats().disk_hits - before.disk_hits}
    return {"arch": target.arch, "tested": target.tested, "results": results, **counts}


if __name__ == "__main__":
    print(json.dumps(run_layers(sys.argv[1] or None)))
