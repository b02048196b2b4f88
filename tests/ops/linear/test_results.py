"""nk.linear's results and argument handling, on the CPU reference and on the GPU."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.ops.arguments import row_stride_of
from tests.support.oracle import FORMATS, Weight, assert_rounded, k_for, k_multiple, poisoned, random_weight

# One in each kernel family, on every architecture.
ROWS = (3, 16, 40, 1100)


def run_and_check(stored, w, m, bias=None, **options):
    x = torch.randn(m, w.shape[1], dtype=w.dtype, device=w.device)
    out = poisoned(m, w.shape[0], dtype=w.dtype, device=w.device)
    assert nk.linear(x, w, bias, out=out, **options) is out
    stored.check(out, x, bias, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_matches_fp64(format, each_dtype, device):
    n = 1352 if device == "cuda" else 72
    stored = random_weight(n, k_for(format, 672), format, device)
    for m in ROWS:
        run_and_check(stored, stored.pack(each_dtype), m, torch.randn(n, dtype=each_dtype, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k", "format"),
    [
        (4640, 4096, "fp8"),
        (24, 4096, "fp8"),
        (5120, 17408, "nvfp4"),
        (7168, 16384, "int4_g128_zp"),
        (4096, 4096, "int4_g32"),
    ],
)
def test_every_bucket_of_a_real_shard(n, k, format, dtype):
    stored = random_weight(n, k, format, "cuda")
    w = stored.pack(dtype)
    for m in (1, 9, 17, 33, 65, 129, 257, 513, 2049):
        run_and_check(stored, w, m)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_formats_and_strides(seed, dtype, device):
    draw = random.Random(seed)
    format, dtype = FORMATS[seed % 5] if seed % 2 else draw.choice(FORMATS), draw.choice([dtype, torch.float16])
    n = int(2 ** draw.uniform(0, 14 if device == "cuda" else 9))
    k = int(2 ** draw.uniform(0, 7)) * k_multiple(format)
    stored = random_weight(n, k, format, device)
    w = stored.pack(dtype)
    for m in (draw.randint(1, 16), int(2 ** draw.uniform(4, 11))):
        x_gap, y_gap = draw.choice([0, 1, 8]), draw.choice([0, 1, 2, 8])
        x = poisoned(m, k + x_gap, dtype=dtype, device=device)[:, x_gap:].normal_()
        canvas = poisoned(m + 1, n + y_gap, dtype=dtype, device=device)
        bias = torch.randn(n, device=device)
        y = nk.linear(x, w, bias, out=canvas[:m, y_gap:], batch_invariant=seed > 12)
        stored.check(y, x, bias, batch_invariant=seed > 12)
        assert canvas[:, :y_gap].isnan().all() and canvas[m].isnan().all()


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_every_code_and_scale_is_decoded_exactly(format, each_dtype, device):
    values = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8, device=device)
    if format == "nvfp4":
        codes = torch.arange(0, 64 * 37, 37, device=device).remainder(256).to(torch.uint8).expand(254, 64)
        stored = Weight(format, codes, values[:, None].expand(254, 8))
    else:
        codes = torch.stack([values.roll(shift) for shift in range(128)], 1)
        stored = Weight(format, codes.view(torch.float8_e4m3fn), torch.ones((), device=device))
    w, identity = stored.pack(each_dtype), torch.eye(128, dtype=each_dtype, device=device)
    assert torch.equal(nk.linear(identity, w).double(), stored.exact().T)
    assert torch.equal(torch.cat([nk.linear(rows, w) for rows in identity.split(16)]).double(), stored.exact().T)


@pytest.mark.parametrize("bits", [4, 8])
def test_every_integer_code_and_zero_point_is_decoded_exactly(bits, each_dtype, device):
    """Each row has another zero point, and each group a power of two of either sign."""
    values = torch.arange(256, device=device)
    codes = torch.stack([values.roll(37 * row) for row in range(2**bits)]).byte()
    groups = 256 * 8 // bits // 32
    scales = (torch.tensor([0.25, -1, 2, -0.5], device=device).repeat(2**bits, groups // 4)).half()
    zero_point = (values[: 2**bits, None] + values[:groups]).remainder(2**bits).byte()
    stored = Weight(f"int{bits}_g32_zp", codes, scales, None, zero_point)
    w, identity = stored.pack(each_dtype), torch.eye(32 * groups, dtype=each_dtype, device=device)
    assert torch.equal(nk.linear(identity, w).double(), stored.exact().T)
    assert torch.equal(torch.cat([nk.linear(rows, w) for rows in identity.split(16)]).double(), stored.exact().T)


@pytest.mark.parametrize("format", ["int4_g32", "int8_g32_zp_f32"])
def test_integer_scales_far_outside_the_16_bit_range(format, each_dtype, device):
    stored = random_weight(1352, 672, format, device)
    stored.weight_scale = stored.weight_scale.float() * 2.0**-60
    stored.global_scale = torch.tensor(2.0**60, device=device)
    for m in (3, 40):
        run_and_check(stored, stored.pack(each_dtype), m)


def sixes(scale_bytes, global_scale, device):
    scales = torch.tensor([scale_bytes], dtype=torch.uint8, device=device)
    return Weight(
        "nvfp4", torch.full((1, 8 * len(scale_bytes)), 0x77, dtype=torch.uint8, device=device), scales, global_scale
    )


@pytest.mark.parametrize("m", [1, 40])
def test_the_global_scale_applies_before_narrowing(m, device):
    w = sixes([0x7E] * 8, 2.0**-12, device).pack(torch.float16)
    assert nk.linear(torch.ones(m, 128, dtype=torch.float16, device=device), w).eq(84).all()


@pytest.mark.parametrize("m", [1, 40])
def test_a_tiny_scale_survives_beside_a_large_one(m, each_dtype, device):
    x = torch.tensor([[0] * 16 + [1] * 16] * m, dtype=each_dtype, device=device)
    assert nk.linear(x, sixes([0x7E, 0x01], 1.0, device).pack(each_dtype)).eq(0.1875).all()


def test_fused_halves_keep_their_own_global_scales(dtype, device):
    ones = torch.full((2, 8), 0x22, dtype=torch.uint8, device=device)
    w = nk.pack_weight(ones, torch.ones(2, 1).to(torch.float8_e4m3fn), torch.tensor([1.0, 2.0]), dtype=dtype)
    assert nk.linear(torch.ones(16, dtype=dtype, device=device), w).tolist() == [16, 32]


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "mxfp8", "int4_g32_zp"])
def test_tiny_activations_do_not_underflow(format, dtype, device):
    stored = random_weight(1352, 672, format, device)
    x = torch.randn(3, 672, dtype=dtype, device=device) * (2.0**-80 if dtype == torch.bfloat16 else 2.0**-8)
    assert_rounded(nk.linear(x, stored.pack(dtype)), stored.linear(x))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_mx_scales_far_outside_the_16_bit_range(format, each_dtype, device):
    stored = random_weight(1352, 672, format, device)
    stored.weight_scale -= 60
    stored.weight_scale[:, 5] -= 40
    stored.global_scale = torch.tensor(2.0**60, device=device)
    for m in (3, 40):
        run_and_check(stored, stored.pack(each_dtype), m)


@pytest.mark.parametrize("m", ROWS)
def test_nan_rows_do_not_reach_their_neighbours(m, dtype, device):
    w = random_weight(1352, 672, "nvfp4", device).pack(dtype)
    x = torch.randn(m, 672, dtype=dtype, device=device)
    clean = nk.linear(x, w)[0]
    x[1:] = float("nan")
    y = nk.linear(x, w)
    assert torch.equal(y[0], clean) and y[1:].isnan().all()


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64)])
def test_no_rows_give_an_empty_result_and_no_kernel(shape, dtype, device):
    w, before = random_weight(40, 64, "nvfp4", device).pack(dtype), nk.stats()
    assert nk.linear(torch.empty(shape, dtype=dtype, device=device), w).shape == (*shape[:-1], 40)
    assert nk.stats() == before


LAYOUTS = {
    "one dimension": lambda new, width: new(width),
    "three dimensions": lambda new, width: new(2, 3, width),
    "batches apart": lambda new, width: new(2, 5, width)[:, :3],
    "last token of each": lambda new, width: new(4, 3, width)[:, -1:],
    "transposed": lambda new, width: new(width, 5).T,
    "every other column": lambda new, width: new(5, 2 * width)[:, ::2],
    "odd address": lambda new, width: new(40 * width + 1)[1:].view(40, width),
    "rows apart": lambda new, width: new(1100, width + 8)[:, 8:],
    "rows oddly apart": lambda new, width: new(1100, width + 3)[:, 3:],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_x_bias_and_out(layout, dtype, device):
    def new(*shape):
        return poisoned(*shape, dtype=dtype, device=device)

    stored = random_weight(1352, 672, "nvfp4", device)
    x, out, bias = layout(new, 672).normal_(), layout(new, 1352), new(2705)[1::2].normal_()
    nk.linear(x, stored.pack(dtype), bias, out=out)
    assert_rounded(out, stored.linear(x, bias))
    assert torch.equal(nk.linear(x, stored.pack(dtype), bias), out)


def test_broadcast_rows_and_outputs_over_inputs(dtype, device):
    stored = random_weight(672, 672, "nvfp4", device)
    w, x = stored.pack(dtype), torch.randn(1, 672, dtype=dtype, device=device).expand(1100, 672)
    exact = stored.linear(x)
    assert_rounded(nk.linear(x, w), exact)
    x = x.clone()
    assert_rounded(nk.linear(x, w, out=x), exact)
    out = torch.randn_like(x)
    exact = stored.linear(x, out[0])
    assert_rounded(nk.linear(x, w, out[0], out=out), exact)


@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12])), min_size=2, max_size=4))
def test_a_row_stride_describes_the_tensor_exactly(dimensions):
    shape, strides = zip(*dimensions, strict=True)
    addresses = torch.arange(200).as_strided(shape, strides)
    rows = addresses.reshape(-1, shape[-1])
    if stride := row_stride_of(addresses):
        assert torch.equal(rows, torch.arange(len(rows))[:, None] * stride + torch.arange(shape[-1]))
        assert rows.unique().numel() == rows.numel()


def test_evenly_spaced_rows_need_no_copy():
    assert row_stride_of(torch.empty(4, 3, 40)[..., :16]) == 40
    assert row_stride_of(torch.empty(4, 3, 40)[:, -1:, :16]) == 120


@pytest.mark.gpu
def test_tensors_past_two_to_the_31_elements(dtype):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    small = random_weight(2048, 8192, "fp8", "cuda")
    codes = small.weight.view(torch.uint8).repeat(130, 1).view(torch.float8_e4m3fn)
    w = nk.pack_weight(codes, small.weight_scale.repeat(130), format="fp8", dtype=dtype)
    del codes
    for m in (2, 8200):  # the weight, then the output too
        x = torch.randn(m, 8192, dtype=dtype, device="cuda")
        assert_rounded(nk.linear(x, w)[-2:, -2048:], small.linear(x[-2:]))
    del w
    small = random_weight(24, 4096, "fp8", "cuda")
    x = torch.randn(2**19 + 3, 4096, dtype=dtype, device="cuda")
    for rows in (x, x[:: 2**18 + 1]):
        assert_rounded(nk.linear(rows, small.pack(dtype))[-20:], small.linear(rows[-20:]))


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x: {"x": x.float()}, TypeError, "x has dtype torch.float32"),
        (lambda x: {"x": x.bfloat16()}, TypeError, "packed for torch.float16; pack it with dtype=torch.bfloat16"),
        (lambda x: {"x": x[:, :48]}, ValueError, "K = 64"),
        (lambda x: {"x": x[0, 0]}, ValueError, "K = 64"),
        (lambda x: {"x": x.to("meta")}, ValueError, "x is on device meta"),
        (lambda x: {"x": [1.0]}, TypeError, "x must be a tensor"),
        (lambda x: {"w": x}, TypeError, "w must be a PackedWeight"),
        (lambda x: {"bias": x[0]}, ValueError, r"bias must have shape \[40\]"),
        (lambda x: {"bias": x[0, :40].double()}, TypeError, "bias must have dtype"),
        (lambda x: {"bias": x[0, :40].to("meta")}, ValueError, "bias is on device"),
        (lambda x: {"out": x}, ValueError, r"out must have shape \[3, 40\]"),
        (lambda x: {"out": x[:, :40].float()}, TypeError, "out must have dtype"),
        (lambda x: {"out": x[:, :40].to("meta")}, ValueError, "out is on device"),
        (lambda x: {"out": x[:1, :40].expand(3, 40)}, ValueError, "out has strides"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, cause, device):
    x = torch.randn(3, 64, dtype=torch.float16, device=device)
    with pytest.raises(error, match=cause):
        nk.linear(**{"x": x, "w": random_weight(40, 64, "nvfp4", device).pack(torch.float16)} | change(x))
