"""The kernels' own source, run on the CPU. Shapes are tiny and ragged in every dimension."""

import pytest
import torch

from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.runner import Runner
from nvrtc_kernels.ops.linear.tilings import Skinny, Tiled
from nvrtc_kernels.ops.linear.wgmma import Wgmma
from tests.support.host_harness import KernelFault, host_gpu
from tests.support.oracle import DTYPES, poisoned, random_weight

CASES = [
    # arch, format, dtype, N, K, rows, tiling
    ("sm_75", "nvfp4", "fp16", 41, 592, (1, 7), Skinny(2, 8, 4, 1, 1, 1)),
    ("sm_75", "mxfp8", "fp16", 24, 288, (11,), Skinny(1, 16, 2, 1, 1, 1)),
    ("sm_80", "nvfp4", "bf16", 136, 1040, (9, 16), Skinny(3, 16, 4, 1, 3, 2)),
    ("sm_80", "fp8_block_32x32", "bf16", 150, 272, (37,), Skinny(3, 32, 2, 1, 3, 1, True)),
    ("sm_80", "nvfp4", "fp16", 200, 80, (19,), Skinny(2, 32, 16, 1, 2, 1, True)),
    ("sm_86", "mxfp4", "fp16", 33, 32, (3,), Skinny(2, 8, 4, 1, 4, 1)),
    ("sm_75", "fp8", "fp16", 70, 208, (35,), Tiled(2, 16, 2, 1)),
    ("sm_80", "nvfp4", "bf16", 137, 336, (17, 70), Tiled(2, 32, 3, 1)),
    ("sm_89", "fp8_block_64x32", "fp16", 140, 272, (20,), Tiled(2, 32, 3, 1)),
    ("sm_120a", "mxfp4", "bf16", 24, 96, (40,), Tiled(1, 16, 4, 1)),
    ("sm_90a", "nvfp4", "bf16", 72, 1808, (1, 13), Skinny(3, 16, 4, 2, 2, 1)),
    ("sm_90a", "fp8", "bf16", 41, 80, (5,), Skinny(1, 8, 2, 3, 3, 1)),
    ("sm_90a", "mxfp8", "bf16", 40, 480, (40,), Skinny(2, 32, 2, 1, 2, 1, True)),
    ("sm_90a", "nvfp4", "fp16", 137, 464, (17, 40), Wgmma(2, 32, split_k=3)),
    ("sm_90a", "nvfp4", "bf16", 264, 336, (35,), Wgmma(2, 16, persistent=True, most_stages=3, streams=True)),
    ("sm_90a", "fp8", "bf16", 136, 272, (40,), Wgmma(1, 16, persistent=True, most_stages=3)),
    ("sm_90a", "fp8_block", "bf16", 150, 272, (20,), Wgmma(1, 16, most_stages=3, depth=2)),
    ("sm_75", "int4_g128_zp", "fp16", 41, 640, (7,), Skinny(2, 8, 4, 1, 1, 1)),
    ("sm_90a", "int4_g32_zp", "bf16", 72, 352, (13,), Skinny(3, 16, 2, 2, 2, 1)),
    ("sm_80", "int8_g32_f32", "fp16", 70, 224, (35,), Tiled(2, 16, 3, 1)),
    ("sm_90a", "int4_g128", "bf16", 137, 384, (40,), Wgmma(2, 32, split_k=2)),
]


def build(folder, arch, format, dtype, n, k, tiling, **options):
    def kernel(x, w, bias, out):
        with host_gpu(arch, folder, **options):
            runner = Runner(LinearProblem(n, k, format, dtype), 0)
            runner.resolve(len(x), tiling)
            return runner.run(x, w._tiles, w._scales, bias, out)

    return kernel


def check(kernel, format, dtype, n, k, m, gap=8):
    """Junk lies between the rows of x, and must stay between those of y."""
    dtype, stored = DTYPES[dtype], random_weight(n, k, format)
    x = poisoned(m, k + 8, dtype=dtype, device="cpu")[:, :k].normal_()
    bias = torch.randn(n, dtype=torch.float32 if gap % 2 else dtype)
    canvas = poisoned(m, n + gap, dtype=dtype, device="cpu")
    stored.check(kernel(x, stored.pack(dtype), bias, canvas[:, :n]), x, bias)
    assert canvas[:, n:].isnan().all()


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([type(case[-1]).__name__, *case[:3]]))
def test_kernel_matches_fp64(case, tmp_path):
    arch, format, dtype, n, k, rows, tiling = case
    kernel = build(tmp_path, arch, format, dtype, n, k, tiling)
    for m in rows:
        for gap in (8, 3):
            check(kernel, format, dtype, n, k, m, gap)


@pytest.mark.parametrize(
    ("format", "dtype", "exact_to", "zero_from"),
    [("mxfp4", "fp16", 24, 29), ("mxfp8", "fp16", 22, 30), ("mxfp8", "bf16", 126, None)],
)
def test_how_far_an_mx_scale_can_lie_below_its_rows_largest(format, dtype, exact_to, zero_from, tmp_path):
    """Row d has a second block 2^d below its first. Each token picks one weight of that block."""
    stored = random_weight(127, 64, format)
    below = torch.arange(127)
    stored.weight_scale[:, 0], stored.weight_scale[:, 1] = 127, 127 - below
    stored.global_scale = torch.exp2(below.float())
    x, out = torch.eye(64, dtype=DTYPES[dtype])[32:], poisoned(32, 127, dtype=DTYPES[dtype], device="cpu")
    kernel = build(tmp_path, "sm_80", format, dtype, 127, 64, Skinny(2, 32, 2, 1, 2, 1))
    y = kernel(x, stored.pack(DTYPES[dtype]), torch.zeros(127), out).double()
    assert torch.equal(y[:, : exact_to + 1], stored.linear(x)[:, : exact_to + 1])
    if zero_from:
        assert y[:, zero_from - 1].any() and not y[:, zero_from:100].any()


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("later < tokens", "later <= tokens", "heap-buffer-overflow"),
        ("[copy_piece ^ copy_token % 8]", "[copy_piece ^ copy_token % 4]", "largest error"),
        ("__syncthreads();", "", "largest error"),
    ],
    ids=["row past the end", "wrong swizzle", "missing barrier"],
)
def test_a_planted_fault_is_caught(right, wrong, symptom, tmp_path):
    def plant(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    kernel = build(tmp_path, "sm_80", "nvfp4", "bf16", 40, 256, Tiled(1, 16, 3, 1), edit=plant)
    with pytest.raises((KernelFault, AssertionError), match=symptom):
        check(kernel, "nvfp4", "bf16", 40, 256, 13)


@pytest.mark.parametrize(
    ("early", "symptom"),
    [
        ("mainloop.ring.start(mainloop.fetcher());", "a copy starts before the PDL wait"),
        ("if (op.x[0] == 0x1234) return;", "use-after-poison"),
    ],
    ids=["a copy", "a load"],
)
def test_a_read_before_the_pdl_wait_is_caught(early, symptom, tmp_path):
    def plant(source):
        assert source.count("mainloop.prepare(settled);") == 1
        return source.replace("mainloop.prepare(settled);", f"mainloop.prepare(settled); {early}")

    kernel = build(tmp_path, "sm_90a", "nvfp4", "bf16", 40, 256, Skinny(1, 8, 2, 1, 2, 1), edit=plant)
    with pytest.raises(KernelFault, match=symptom):
        check(kernel, "nvfp4", "bf16", 40, 256, 3)


@pytest.mark.parametrize(
    "tiling", [Skinny(1, 8, 2, 1, 2, 1), Wgmma(1, 16, most_stages=3)], ids=["a ring", "a producer"]
)
def test_a_refill_with_no_proxy_fence_is_caught(tiling, tmp_path):
    def plant(source):
        return source.replace("fence_proxy_async();  //", "//")

    kernel = build(tmp_path, "sm_90a", "nvfp4", "bf16", 40, 512, tiling, edit=plant)
    with pytest.raises(KernelFault, match="TMA refills a stage with no proxy fence"):
        check(kernel, "nvfp4", "bf16", 40, 512, 3)
