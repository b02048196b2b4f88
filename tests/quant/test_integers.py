"""INT4 and INT8 weights: other tools' files, what the tensors decide, quantisation, and refusals."""

import pytest
import torch
from safetensors.torch import load_file

import nvrtc_kernels as nk
from tests.support.oracle import FORMATS, Weight, integer_parts, pack, random_weight
from tests.support.paths import GOLDEN

INTEGERS = [format for format in FORMATS if integer_parts(format)]


def fields(words, bits):
    """The fields of each 32-bit word along the last dimension, the lowest first."""
    return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(-2)


def read_awq(t, bits):
    def columns(words):
        return fields(words, bits).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1).T

    return columns(t["qweight"]), t["scales"].T, columns(t["qzeros"])


def read_gptq_v2(t, bits):
    return fields(t["qweight"].T, bits), t["scales"].T, fields(t["qzeros"], bits).T


def read_gptq_v1(t, bits):
    codes, scales, zeros = read_gptq_v2(t, bits)
    return codes, scales, (zeros + 1) % 2**bits


def read_compressed_tensors(t, bits):
    zeros = fields(t["weight_zero_point"].T, bits).T if "weight_zero_point" in t else None
    return fields(t["weight_packed"], bits), t["weight_scale"], zeros


READERS = {"autoawq": read_awq, "gptq_v1": read_gptq_v1, "gptq_v2": read_gptq_v2, "ct": read_compressed_tensors}
FILES = [
    "autoawq_int4_g128",
    "gptq_v1_int4_sym",
    "gptq_v1_int4_asym",
    "gptq_v1_int8_sym",
    "gptq_v2_int4_asym",
    "ct_int4_g128",
    "ct_int4_g32",
    "ct_int4_g128_asym",
    "ct_int8",
]


@pytest.mark.parametrize("name", FILES)
def test_dequantize_agrees_with_the_tool_that_wrote_the_file(name, each_dtype, device):
    t, (tool, _, rest) = load_file(GOLDEN / f"{name}.safetensors"), name.partition("_int")
    bits = int(rest[0])
    codes, scales, zeros = READERS[tool](t, bits)
    codes = (codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes).byte().to(device)
    zero_point = None if zeros is None else zeros.byte()
    w = nk.pack_weight(codes, scales, format=f"int{bits}", zero_point=zero_point, dtype=each_dtype)
    assert torch.equal(nk.dequantize(w).to("cpu", t["dequantized"].dtype), t["dequantized"])


@pytest.mark.parametrize("format", INTEGERS)
def test_the_tensors_decide_the_variant(format):
    w = pack(random_weight(5, 256, format).tensors, format[:4])
    assert (w.format, w._format) == (format[:4], format) and format in repr(w)


def test_scales_keep_their_values_in_the_narrowest_field_that_holds_them():
    codes = torch.randint(0, 256, (4, 32), dtype=torch.uint8)
    for scales, format in [
        (torch.tensor([3e-30, -7e-31]).bfloat16(), "int4_g32"),
        (torch.tensor([65504, 6e-8]).half(), "int4_g32"),
        (torch.tensor([0.0, -0.0]).half(), "int4_g32"),
        (torch.tensor([1.3, 1.7e-12]).bfloat16(), "int4_g32_f32"),
    ]:
        stored = Weight("int4_g32", codes, scales.expand(4, 2))
        w = pack(stored.tensors, "int4")
        assert w._format == format and torch.equal(nk.dequantize(w).double(), stored.exact())


@pytest.mark.parametrize("format", INTEGERS)
def test_quantize_is_within_half_a_step_of_the_finest_grid_that_spans_a_group(format, device):
    bits, group, has_zero_point, _ = integer_parts(format)
    dense = (torch.randn(6, 256, device=device) + torch.arange(-3, 3, device=device)[:, None]).half()
    groups = dense.double().view(6, -1, group or 256)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    step = (high - low if has_zero_point else 2 * torch.maximum(high, -low)) / (2**bits - 1)
    error = (Weight(format, *nk.quantize(dense, format)).exact().view_as(groups) - groups).abs()
    assert (error <= step * (0.5 + 2**bits * 2**-11)).all()  # the scale is rounded to fp16


def test_quantize_takes_options_in_place_of_a_variants_name():
    dense = torch.randn(6, 256)
    for options, format in [({}, "int4_g128"), ({"per_row": True, "zero_point": True}, "int4_row_zp")]:
        assert pack(nk.quantize(dense, "int4", **options), "int4")._format == format
    with pytest.raises(ValueError, match="zero_point applies to the integer formats"):
        nk.quantize(dense, "nvfp4", zero_point=True)


CODES, SCALES = torch.zeros(8, 128, dtype=torch.uint8), torch.ones(8, 2).half()
ZEROS = torch.zeros(8, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"weight": CODES.int()}, TypeError, "weight must have dtype torch.uint8"),
        ({"weight": CODES.char(), "format": "int8"}, TypeError, "weight must have dtype torch.uint8"),
        ({"weight": CODES[:, :4], "weight_scale": SCALES[:, :1]}, ValueError, "multiple of 16"),
        ({"weight": CODES[:, :48], "format": "int4_g64"}, ValueError, "multiple of 64"),
        ({"weight_scale": 1.0}, TypeError, "weight_scale must be a tensor"),
        ({"weight_scale": ZEROS}, TypeError, "weight_scale must"),
        ({"weight_scale": SCALES.T}, ValueError, r"\[8, 2\] \(groups of 128\).*not \[2, 8\]"),
        ({"weight_scale": SCALES.repeat(1, 8)}, ValueError, r"groups of 32.*not \[8, 16\]"),
        ({"format": "int4_g32"}, ValueError, r"must have shape \[8, 8\] \(groups of 32\), not"),
        ({"weight_scale": SCALES / 0}, ValueError, "weight_scale holds NaN or infinity"),
        ({"weight_scale": torch.tensor([1e30, 1e-30]).expand(8, 2)}, ValueError, r"at \[0, 1\] is too far below"),
        ({"zero_point": ZEROS + 16}, ValueError, r"zero_point holds 16 at \[0, 0\]"),
        ({"zero_point": ZEROS.int()}, TypeError, "zero_point must have dtype torch.uint8"),
        ({"zero_point": ZEROS[:, :1]}, ValueError, r"zero_point must have weight_scale's shape \[8, 2\]"),
        ({"zero_point": 8}, TypeError, "zero_point must be a tensor"),
        ({"format": "int4_g128_zp"}, ValueError, "zero_point is missing"),
        ({"format": "mxfp4", "zero_point": ZEROS}, ValueError, "mxfp4 weights have none"),
        ({"input_scale": 1.0}, nk.UnsupportedError, "input_scale"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(change, error, cause):
    with pytest.raises(error, match=cause):
        nk.pack_weight(**{"weight": CODES, "weight_scale": SCALES, "format": "int4"} | change)
