"""The four-bit kernels' own source, run on the CPU. Shapes are tiny and ragged in every dimension."""

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.ops.mm_fp4.problem import MmFp4Problem, QuantizeProblem
from nvrtc_kernels.ops.mm_fp4.runner import Quantizer, Runner
from nvrtc_kernels.ops.mm_fp4.tilings import Skinny, Tiled, Wgmma
from tests.support.fp4_oracle import (
    NAN,
    arguments,
    edge_rows,
    product,
    quantized,
    random_alpha,
    random_operand,
    swizzled,
)
from tests.support.host_harness import host_gpu
from tests.support.oracle import DTYPES, assert_rounded, poisoned

CASES = [
    # arch, dtype, N, K, rows, tiling
    ("sm_75", "bf16", 41, 1360, (7,), Skinny(2, 8, 2, 1, 2, 1)),
    ("sm_80", "fp16", 150, 864, (16,), Skinny(3, 16, 1, 1, 3, 1)),
    ("sm_90a", "bf16", 137, 1616, (9,), Skinny(3, 16, 1, 2, 2, 1)),
    ("sm_90a", "fp16", 24, 96, (133,), Skinny(1, 32, 2, 1, 2, 1)),
    ("sm_90a", "fp16", 137, 592, (37,), Wgmma(32)),
    ("sm_120a", "bf16", 137, 1392, (1, 13), Skinny(4, 16, 2, 1, 2, 1, native=True)),
    ("sm_121a", "fp16", 41, 336, (61,), Skinny(1, 32, 1, 1, 2, 1, native=True)),
    ("sm_120a", "fp16", 137, 592, (133,), Tiled()),
    ("sm_121a", "bf16", 24, 96, (37,), Tiled()),
]


def multiply(folder, arch, dtype, tiling, a, b, alpha, **options):
    """Into a canvas, whose margin must stay as it was."""
    (m, half_k), n = a.codes.shape, len(b.codes)
    canvas = poisoned(m, n + 3, dtype=DTYPES[dtype], device="cpu")
    with host_gpu(arch, folder, **options):
        runner = Runner(MmFp4Problem(n, 2 * half_k, dtype), 0, native=False)
        runner.resolve(m, tiling)
        y = runner.run(*arguments(a, b), alpha, canvas[:, :n])
    assert canvas[:, n:].isnan().all()
    return y


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([type(case[-1]).__name__, *case[:2]]))
def test_kernel_matches_fp64_and_keeps_nan_to_its_row(case, tmp_path):
    arch, dtype, n, k, rows, tiling = case
    for m in rows:
        a, b, alpha = random_operand(m, k), random_operand(n, k), random_alpha(k, m)
        exact = product(a, b, alpha)
        b.scales[-1, 1] = NAN
        y = multiply(tmp_path, arch, dtype, tiling, a, b, alpha)
        assert y[:, -1].isnan().all()
        assert_rounded(y[:, :-1], exact[:, :-1])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("multiply_tile<1>(", "multiply_tile<0>("), ("mma_fp4<kSelectA, kTokenTile>", "mma_fp4<kSelectA, 0>")],
    ids=["weights", "tokens"],
)
def test_a_wrong_scale_selector_is_caught(right, wrong, tmp_path):
    def plant(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    a, b, alpha = random_operand(13, 64), random_operand(32, 64), random_alpha(64)
    y = multiply(tmp_path, "sm_120a", "bf16", Skinny(2, 16, 1, 1, 2, 1, native=True), a, b, alpha, edit=plant)
    with pytest.raises(AssertionError, match="largest error"):
        assert_rounded(y, product(a, b, alpha))


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "bf16"), ("sm_90a", "fp16")])
def test_quantiser_follows_the_definition(arch, dtype, tmp_path, monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs).fill_(0xAB))
    x = poisoned(261, 88, dtype=DTYPES[dtype], device="cpu")[:, :80].normal_()
    x[:, 16:32] = edge_rows(x.dtype)
    with host_gpu(arch, tmp_path):
        quantizer = Quantizer(QuantizeProblem(80, dtype), 0)
        for rows, scale, inverse, swizzle in ((261, 1.0, False, True), (128, 0.37, True, True), (3, 9.1, False, False)):
            scale = torch.tensor([scale])
            codes, scales = quantizer.run(x[:rows], scale, inverse, swizzle)
            expected = quantized(x[:rows], 1 / scale if inverse else scale)
            assert torch.equal(codes, expected.codes)
            assert torch.equal(scales, swizzled(expected.scales, 0) if swizzle else expected.scales)
        found = quantizer.run(x, scale := torch.tensor([61.3]), False, False, as_flashinfer=True)
    monkeypatch.setenv("FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH", "1")
    assert all(map(torch.equal, found, nk.fp4_quantize(x, scale, is_sf_swizzled_layout=False)))
