"""nk.fp4_quantize against the format's definition."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nvrtc_kernels as nk
from nvrtc_kernels.quant.swizzle import swizzle, unswizzle
from tests.support.fp4_oracle import NAN, edge_rows, nearest, quantized, swizzled
from tests.support.oracle import DTYPES, E2M1, E4M3
from tests.support.paths import GOLDEN


def assert_follows_the_definition(x, gain):
    codes, scales = nk.fp4_quantize(x, torch.tensor([gain], device=x.device))
    expected = quantized(x, gain)
    assert codes.dtype == scales.dtype == torch.uint8 and codes.shape == (*x.shape[:-1], x.shape[-1] // 2)
    assert torch.equal(codes.flatten(), expected.codes.flatten())
    assert torch.equal(scales, swizzled(expected.scales, 0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (16,), (128, 64), (200, 208), (2, 65, 672), (0, 48)], ids=str)
def test_random_values_over_many_decades(shape, dtype, device):
    x = torch.randn(shape, device=device) * 10 ** (6 * torch.rand(*shape[:-1], 1, device=device) - 4)
    torch.full((4096, 128), 0xAB, dtype=torch.uint8, device=device)  # what the allocator hands out next
    assert_follows_the_definition(x.to(DTYPES[dtype]), 61.3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tie_at_every_scale(dtype, device):
    assert_follows_the_definition(edge_rows(DTYPES[dtype]).to(device), 1.0)


@pytest.mark.parametrize("gain", [1.0, 61.3, 448 / 3])
def test_flashinfers_order_of_operations(gain, device, monkeypatch):
    """Its steps, in numpy's fp32. They decide some ties the other way, and saturate a block whose scale is 0."""
    x, gain = torch.cat([edge_rows(torch.bfloat16), torch.randn(300, 16).bfloat16()]), np.float32(gain)
    x = x[x.isfinite().all(1)]
    values, one = x.float().numpy(), np.float32(1)
    amax = np.abs(values).max(1, keepdims=True)
    scales = nearest(torch.tensor(amax * (gain * (one / np.float32(6)))).double(), E4M3[:NAN])
    with np.errstate(all="ignore"):
        factors = np.minimum(one / (E4M3[scales].float().numpy() * (one / gain)), np.finfo(np.float32).max)
        scaled = torch.tensor(values * np.where(amax > 0, factors, 0))
    codes = nearest(scaled.double().abs().clamp(max=6), E2M1[:8]) + 8 * scaled.signbit()
    given = x.to(device), torch.tensor([gain], device=device)
    usual = nk.fp4_quantize(*given)[0]
    monkeypatch.setenv("FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH", "1")
    found = nk.fp4_quantize(*given, is_sf_swizzled_layout=False)
    assert found[0].tolist() == (codes[:, ::2] + 16 * codes[:, 1::2]).tolist() and found[1].tolist() == scales.tolist()
    assert not torch.equal(found[0], usual)


def test_ties_saturation_and_zero_blocks_by_value(device):
    x = torch.zeros(5, 16)
    x[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    x[1, :2] = torch.tensor([60000, -2000])
    x[3, 0], x[4, :2] = -1e-4, torch.tensor([torch.nan, 1])
    codes, scales = nk.fp4_quantize(x.half().to(device), is_sf_swizzled_layout=False)
    assert scales.flatten().tolist() == [0x38, 0x7E, 0, 0, NAN]
    assert codes[0, :4].tolist() == [0x20, 0x42, 0x64, 0x76]  # 0 1 1 2 2 4 4 6
    assert codes[1, 0] == 0xE7 and not codes[2:].any()  # 6 and -4, times 448


def test_the_scales_layout_is_the_golden_one(device):
    golden = {name: t.view(torch.uint8) for name, t in load_file(GOLDEN / "scale_swizzle_128x4.safetensors").items()}
    linear, expected = golden["linear"], golden["swizzled"]
    assert torch.equal(swizzle(linear).flatten(), expected) and torch.equal(swizzled(linear, 0).flatten(), expected)
    assert torch.equal(unswizzle(expected, slice(128, 200), 13), linear[128:])
    x = (6 * E4M3[linear.long() % 128 % NAN]).repeat_interleave(16, 1).to(device, torch.float16)
    assert torch.equal(nk.fp4_quantize(x)[1].flatten().cpu(), expected % 128 % NAN)


def test_other_layouts_and_the_inverse_scale(device):
    x = torch.randn(48, 100, dtype=torch.float16, device=device)
    for view in (x[:, :96], x[:, 4:100], x[::2, :64:2], x[:1, :32].expand(3, 32)):
        assert_follows_the_definition(view, 7.0)
    rows, scale = x[:, :96].contiguous(), torch.tensor(0.125, dtype=torch.float64)
    codes, scales = nk.fp4_quantize(rows.T, scale, 16, False, True, False, True)
    assert torch.equal(codes.T, quantized(rows, 8).codes)
    assert torch.equal(scales.T, swizzled(quantized(rows, 8).scales, 0))


X = torch.ones(2, 32, dtype=torch.float16)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"sf_vec_size": 32}, nk.UnsupportedError, "sf_vec_size"),
        ({"sf_use_ue8m0": True}, nk.UnsupportedError, "sf_use_ue8m0"),
        ({"is_sf_8x4_layout": True}, nk.UnsupportedError, "is_sf_8x4_layout"),
        ({"nvfp4_4over6": object()}, nk.UnsupportedError, "nvfp4_4over6"),
        ({"input": X.to(torch.float8_e4m3fn)}, nk.UnsupportedError, "float8"),
        ({"backend": "other"}, ValueError, "backend"),
        ({"input": X.float()}, TypeError, "input must have dtype"),
        ({"input": X[:, :24]}, ValueError, "multiple of 16"),
        ({"input": X.T.contiguous().T}, ValueError, "column-major"),
        ({"global_scale": torch.ones(2)}, ValueError, "one element"),
        ({"global_scale": 1.0}, TypeError, "global_scale must be a tensor"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, error, cause):
    with pytest.raises(error, match=cause):
        nk.fp4_quantize(**{"input": X} | options)
