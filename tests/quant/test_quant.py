import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import nvrtc_kernels as nk
from tests.support.oracle import (
    DTYPES,
    FORMATS,
    Weight,
    block_of,
    integer_parts,
    k_for,
    k_multiple,
    pack,
    random_weight,
    stacked,
)
from tests.support.paths import GOLDEN

VECTORS = [
    ("modelopt_nvfp4_random", "", "nvfp4", {}),
    ("modelopt_nvfp4_edge", "", "nvfp4", {}),
    ("modelopt_fp8_tensor_channel", "tensor.", "fp8", {}),
    ("modelopt_fp8_tensor_channel", "channel.", "fp8", {"per_row": True}),
    ("modelopt_fp8_block", "", "fp8_block", {}),
    ("modelopt_mx_edge", "mxfp4.", "mxfp4", {}),
    ("modelopt_mx_edge", "mxfp8.", "mxfp8", {}),
]


def golden(name, prefix="", device="cpu"):
    tensors = load_file(GOLDEN / f"{name}.safetensors", device=device)
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8)


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("vector", [*VECTORS, ("modelopt_nvfp4_all_codes", "", "nvfp4", {})], ids=str)
def test_dequantize_is_bit_equal_to_modelopt(vector, dtype, device):
    name, prefix, format, _ = vector
    t = golden(name, prefix, device)
    w = nk.pack_weight(
        t["weight"], t["weight_scale"], t.get("weight_scale_2"), format.removesuffix("_block"), dtype=dtype
    )
    assert w.format == format
    assert torch.equal(nk.dequantize(w), t["dequant_f32"])


@pytest.mark.parametrize("name", ["ct_nvfp4_random", "ct_nvfp4_edge"])
def test_compressed_tensors_loads_with_the_reciprocal_scale(name):
    t = golden(name)
    w = nk.pack_weight(t["weight_packed"], t["weight_scale"], 1 / t["weight_global_scale"])
    torch.testing.assert_close(nk.dequantize(w), t["dequant_bf16"].float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("vector", VECTORS, ids=str)
def test_quantize_gives_modelopts_bytes(vector, device):
    name, prefix, format, options = vector
    t = golden(name, prefix, device)
    weight, scale, global_scale = nk.quantize(t["input"], format, **options)
    assert torch.equal(raw(scale), raw(t["weight_scale"]))
    assert torch.equal(raw(weight), raw(t["weight"]))
    assert global_scale == t.get("weight_scale_2")


@pytest.mark.parametrize("format", FORMATS)
def test_an_all_zero_weight_stays_zero(format):
    assert torch.equal(nk.dequantize(pack(nk.quantize(torch.zeros(5, 256), format), format)), torch.zeros(5, 256))


@given(st.integers(1, 300), st.integers(1, 9), st.sampled_from(FORMATS), st.sampled_from(list(DTYPES.values())))
def test_packing_keeps_every_value(n, blocks, format, dtype):
    stored = random_weight(n, blocks * k_multiple(format), format)
    torch.testing.assert_close(nk.dequantize(stored.pack(dtype)).double(), stored.exact(), rtol=2e-7, atol=0)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_of_several_slices_keeps_every_value(format, device):
    stored = random_weight(1100, k_for(format, 2080), format, device)
    torch.testing.assert_close(nk.dequantize(stored.pack()).double(), stored.exact(), rtol=2e-7, atol=0)


def test_negative_scales_and_extreme_exponents_keep_their_values():
    scales = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8)
    stored = Weight("nvfp4", torch.randint(0, 256, (254, 8), dtype=torch.uint8), scales[:, None])
    assert torch.equal(nk.dequantize(stored.pack()).double(), stored.exact())
    exponents = torch.stack([torch.arange(250), torch.arange(250).flip(0)], 1).to(torch.uint8)
    stored = Weight("mxfp4", torch.randint(0, 256, (250, 32), dtype=torch.uint8), exponents)
    assert torch.equal(nk.dequantize(stored.pack(torch.float16)).double(), stored.exact())


def test_views_of_larger_tensors_pack_as_their_values():
    stored = random_weight(40, 96, "nvfp4")
    codes, scales = torch.zeros(64, 128, dtype=torch.uint8), torch.full((8, 128), 0x7F, dtype=torch.uint8).T
    codes[3:43, 1:97:2], scales[:40, :6] = stored.weight, stored.weight_scale.view(torch.uint8)
    w = nk.pack_weight(codes[3:43, 1:97:2], scales[:40, :6], stored.global_scale)
    assert torch.equal(nk.dequantize(w), nk.dequantize(stored.pack()))


@pytest.mark.parametrize("format", FORMATS)
def test_packed_size_is_within_two_percent_of_the_checkpoint(format):
    tensors = nk.quantize(torch.randn(256, 512), format)
    assert pack(tensors, format).nbytes <= 1.02 * sum(tensor.nbytes for tensor in tensors if tensor is not None)


def test_reload_keeps_addresses_and_a_refused_one_changes_nothing():
    first, second = random_weight(24, 64, "nvfp4"), random_weight(24, 64, "nvfp4")
    with torch.inference_mode():
        w = first.pack()
    addresses = w._tiles.data_ptr(), w._scales.data_ptr()
    with pytest.raises(ValueError, match="NaN"):
        w.copy_(second.weight, second.weight_scale, float("nan"))
    with pytest.raises(ValueError, match=r"shape \[8, 64\]"):
        w.copy_(*random_weight(8, 64, "nvfp4").tensors)
    assert torch.equal(nk.dequantize(w), nk.dequantize(first.pack()))
    assert torch.equal(nk.dequantize(w.copy_(*second.tensors)), nk.dequantize(second.pack()))
    assert addresses == (w._tiles.data_ptr(), w._scales.data_ptr())


@pytest.mark.parametrize("format", FORMATS)
def test_saving_and_copying_keep_the_value(format):
    w, file = random_weight(130, k_for(format, 160), format).pack(torch.float16), io.BytesIO()
    torch.save(w, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (saved, copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert (twin._format, twin.dtype) == (format, torch.float16)
        assert torch.equal(nk.dequantize(twin), nk.dequantize(w))


CODES, SCALES = torch.zeros(8, 16, dtype=torch.uint8), torch.ones(8, 2).to(torch.float8_e4m3fn)
FP8 = torch.zeros(8, 32).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((CODES, SCALES, 1.0, "int3"), ValueError, "unknown format 'int3'"),
        ((CODES.float(), SCALES), TypeError, "weight must have dtype"),
        ((CODES, SCALES.float()), TypeError, "weight_scale must have dtype"),
        ((CODES, None), TypeError, "weight_scale must be a tensor"),
        ((CODES[0], SCALES), ValueError, "two dimensions"),
        ((CODES[:, :12], SCALES), ValueError, "multiple of 16"),
        ((CODES[:0], SCALES[:0]), ValueError, "N must be from 1"),
        ((CODES, SCALES.T), ValueError, r"weight_scale must have shape \[8, 2\]"),
        ((CODES, torch.full((8, 2), 0xFF, dtype=torch.uint8)), ValueError, r"weight_scale holds NaN at \[0, 0\]"),
        ((CODES, SCALES, torch.ones(2)), ValueError, "global_scale must be a scalar"),
        ((CODES, SCALES, float("inf")), ValueError, "global_scale holds NaN or infinity"),
        ((FP8, torch.ones(32), None, "fp8"), ValueError, "per row"),
        ((torch.full((8, 32), float("nan")).to(FP8.dtype), 1.0, None, "fp8"), ValueError, "weight holds NaN"),
        ((FP8, torch.full((8, 1), 255, dtype=torch.uint8), None, "mxfp8"), ValueError, "weight_scale holds NaN"),
        ((CODES[:, :8], CODES[:, :1], None, "mxfp4"), ValueError, "multiple of 32"),
    ],
)
def test_bad_weights_are_refused_by_name(arguments, error, cause):
    with pytest.raises(error, match=cause):
        nk.pack_weight(*arguments)


def test_bad_options_are_refused_by_name():
    with pytest.raises(TypeError, match="dtype"):
        nk.pack_weight(CODES, SCALES, dtype=torch.float32)
    with pytest.raises(ValueError, match="NaN"):
        nk.quantize(torch.full((4, 16), float("nan")))
    with pytest.raises(ValueError, match="per_row"):
        nk.quantize(torch.ones(4, 16), per_row=True)


def random_stack(experts, n, k, format, device="cpu"):
    weights = [random_weight(n, k, format, device) for _ in range(experts)]
    return stacked(weights), torch.stack([w.exact() for w in weights])


STACKS = [(1, 16, 32), (5, 41, 96), (70, 130, 160), (2, 1100, 1056)]


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (format, shape)
        for turn, format in enumerate(FORMATS)
        for shape in (STACKS[turn % 3 :: 3] if integer_parts(format) else STACKS)
    ],
    ids=str,
)
def test_a_stack_keeps_every_value(format, shape, device):
    """Experts are packed all at once, several at a time, or each in slices."""
    shape = *shape[:2], k_for(format, shape[2])
    tensors, exact = random_stack(*shape, format, device)
    w = pack(tensors, format.removesuffix("_block") if shape[1] > 128 else format)
    assert (w.shape, w.format) == (
        shape,
        format[:4] if integer_parts(format) else "fp8_block" if block_of(format) else format,
    )
    torch.testing.assert_close(nk.dequantize(w).double(), exact, rtol=2e-7, atol=0)


@pytest.mark.parametrize("shape", [(), (3,), (3, 1), (3, 1, 1), (3, 2), (3, 32), (3, 32, 1)], ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_a_stacks_scale_is_per_expert_per_half_or_per_row(format, shape):
    (weight, scale, _), _ = random_stack(3, 32, 48, format)
    factor = torch.exp2(torch.arange(torch.Size(shape).numel()) - 40.0).view(shape)
    plain, scaled = (
        nk.pack_weight(weight, *((each, None) if format == "fp8" else (scale, each)), format) for each in (1.0, factor)
    )
    for expert, row in [(0, 0), (1, 15), (1, 16), (2, 31)]:
        own = factor[expert].flatten() if shape else factor[None]
        expected = nk.dequantize(plain)[expert, row] * own[row * len(own) // 32]
        assert torch.equal(nk.dequantize(scaled)[expert, row], expected)


@pytest.mark.parametrize("format", FORMATS)
def test_each_expert_of_a_stack_is_quantised_alone(format):
    dense = torch.randn(3, 130, k_for(format, 64)) * torch.tensor([1.0, 0.0, 300.0])[:, None, None]
    alone = [nk.dequantize(pack(nk.quantize(expert, format), format)) for expert in dense]
    assert torch.equal(nk.dequantize(pack(nk.quantize(dense, format), format)), torch.stack(alone))


@pytest.mark.parametrize("format", FORMATS)
def test_a_stack_reloads_saves_and_copies(format):
    def reload(tensors):
        return w.copy_(*tensors[:3], zero_point=tensors[3] if tensors[3:] else None)

    k = k_for(format, 160)
    (first, _), (second, exact) = (random_stack(3, 130, k, format) for _ in range(2))
    w, file = pack(first, format), io.BytesIO()
    address = w._tiles.data_ptr()
    with pytest.raises(ValueError, match=rf"shape \[2, 130, {k}\]"):
        reload(random_stack(2, 130, k, format)[0])
    torch.save(reload(second), file)
    assert w._tiles.data_ptr() == address and f"3 x 130 x {k}" in repr(w)
    for twin in (w, torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(w)):
        torch.testing.assert_close(nk.dequantize(twin).double(), exact, rtol=2e-7, atol=0)


def test_bad_stacks_are_refused_by_name():
    codes, scales = CODES.expand(3, -1, -1), SCALES.view(torch.uint8).repeat(3, 1, 1)
    spoiled = scales.clone()
    spoiled[2, 5, 1] = 0x7F
    for arguments, cause in [
        ((codes[None], scales[None]), "or three for a stack of experts"),
        ((codes[:0], scales[:0]), "from 1 to 4096 experts, not 0"),
        ((CODES.expand(4097, -1, -1), scales), "from 1 to 4096 experts, not 4097"),
        ((codes, SCALES), r"weight_scale must have shape \[3, 8, 2\]"),
        ((codes, spoiled), r"weight_scale holds NaN at \[2, 5, 1\]"),
        ((codes, scales, torch.ones(8)), r"\[3\] \(per expert\), \[3, 2\] \(per half"),
        ((codes[:, :7], scales[:, :7], torch.ones(3, 2)), "for an even N"),
        ((FP8.expand(3, -1, -1), torch.ones(8), None, "fp8"), r"\[3, 1, 1\] \(per 128 x 128 block\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            nk.pack_weight(*arguments)
