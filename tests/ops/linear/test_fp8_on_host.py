"""The kernels for FP8 activations and their quantiser, on the CPU. Shapes are tiny and ragged in every dimension."""

from functools import partial

import pytest
import torch

from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.runner import Runner
from nvrtc_kernels.ops.linear.tilings import Tiled
from nvrtc_kernels.ops.linear.wgmma import Wgmma
from tests.support.host_harness import host_gpu
from tests.support.oracle import DTYPES, assert_rounded, poisoned, random_weight

Deep = partial(Wgmma, depth=2, most_stages=3)
Streamed = partial(Deep, persistent=True, streams=True)
CASES = [
    # arch, format, dtype, N, K, rows, tiling
    ("sm_90a", "fp8", "bf16", 72, 2448, 35, Deep(1, 48)),
    ("sm_90a", "fp8_block_64x128", "bf16", 200, 592, 140, Streamed(2, 128, multicast=True, transposed_rows=128)),
    ("sm_90a", "fp8_block_32x32", "fp16", 137, 336, 41, Deep(2, 32, split_k=2)),
    ("sm_90a", "nvfp4", "bf16", 137, 1168, 41, Streamed(2, 32)),
    ("sm_90a", "int4_g64_zp", "fp16", 137, 320, 41, Streamed(2, 32)),
    ("sm_89", "int4_g32_zp", "bf16", 70, 352, 41, Tiled(1, 32, 3, 1)),
    ("sm_120a", "mxfp4", "fp16", 70, 160, 41, Tiled(2, 32, 2, 1)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(case[:3]))
def test_kernel_matches_fp64(case, tmp_path):
    check(tmp_path, *case)


def check(folder, arch, format, dtype, n, k, m, tiling, sms=6):
    """Junk lies between the rows of x, and must stay between those of y."""
    stored = random_weight(n, k, format)
    w = stored.pack(DTYPES[dtype], input_format="fp8")
    x = poisoned(m, k + 8, dtype=w.dtype, device="cpu")[:, :k].normal_()
    bias, canvas = torch.randn(n), poisoned(m, n + 8, dtype=w.dtype, device="cpu")
    with host_gpu(arch, folder, sms=sms):
        runner = Runner(LinearProblem(n, k, format, dtype, input_format="fp8"), 0)
        runner.resolve(m, tiling)
        y = runner.run(x, w._tiles, w._scales, bias, canvas[:, :n])
    assert_rounded(y, stored.linear_fp8(x, bias))
    assert canvas[:, n:].isnan().all()
