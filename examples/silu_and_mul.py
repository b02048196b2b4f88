"""SwiGLU with CUDA's bf16 header, 2-D blocks and PDL. Without a GPU it is only prewarmed, for an H100."""

from pathlib import Path

import torch

import nvrtc_kernels as nk

TEMPLATE = Path(__file__).with_name("silu_and_mul.cu.j2").read_text()
ROWS = 4  # of a block


def silu_and_mul_kernel(width: int) -> nk.CustomKernel:
    x, y = nk.TensorArg(torch.bfloat16, ("rows", 2 * width)), nk.TensorArg(torch.bfloat16, ("rows", width), writes=True)
    args = {"x": x, "y": y, "rows": "int64", "clamp": "bool"}
    return nk.CustomKernel("silu_and_mul", TEMPLATE, args, params={"width": width}, threads=(128, ROWS), pdl=True)


if __name__ == "__main__":
    silu_and_mul = silu_and_mul_kernel(1024)
    if torch.cuda.is_available():
        x = torch.randn(10, 2048, dtype=torch.bfloat16, device="cuda")
        y, (gate, up) = x.new_empty(10, 1024), x.float().chunk(2, 1)
        silu_and_mul(x, y, clamp=False, grid=-(-len(x) // ROWS))
        expected = torch.nn.functional.silu(gate) * up
        print(f"Relative error against torch: {(y - expected).norm() / expected.norm():.1e}")
    else:
        print(f"No GPU, so no kernel ran. Prewarmed {nk.prewarm(silu_and_mul, gpu='h100').kernels} for an H100.")
