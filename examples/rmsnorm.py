"""A fused residual add and RMSNorm as your own kernel. Without a GPU it is only prewarmed, for an H100."""

from pathlib import Path

import torch

import nvrtc_kernels as nk

TEMPLATE = Path(__file__).with_name("rmsnorm.cu.j2").read_text()


def rmsnorm_kernel(hidden: int, threads: int = 256) -> nk.CustomKernel:
    rows_in = nk.TensorArg(torch.bfloat16, ("rows", hidden))
    rows_out = nk.TensorArg(torch.bfloat16, ("rows", hidden), writes=True)
    weight = nk.TensorArg(torch.bfloat16, (hidden,))
    args = {"x": rows_in, "residual": rows_out, "weight": weight, "y": rows_out, "eps": "float32"}
    return nk.CustomKernel("rmsnorm", TEMPLATE, args, params={"hidden": hidden, "threads": threads}, threads=threads)


if __name__ == "__main__":
    rmsnorm = rmsnorm_kernel(4096)
    if torch.cuda.is_available():
        x, residual, y = torch.randn(3, 8, 4096, dtype=torch.bfloat16, device="cuda")
        weight = torch.rand(4096, dtype=torch.bfloat16, device="cuda")
        expected = torch.rms_norm(x.float() + residual, (4096,), weight.float(), 1e-6)
        rmsnorm(x, residual, weight, y, 1e-6, grid=len(x))
        print(f"Relative error against torch: {(y - expected).norm() / expected.norm():.1e}")
    else:
        print(f"No GPU, so no kernel ran. Prewarmed {nk.prewarm(rmsnorm, gpu='h100').kernels} for an H100.")
