"""nk.moe with input_format="fp8", on the CPU reference and on the GPU."""

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.driver import current_target
from tests.support.oracle import k_for, poisoned, random_experts, random_routes

LAYERS = [
    # formats, activation, H, I
    (("fp8_block", "fp8_block"), "swiglu", 512, 384),
    (("fp8_block_64x128", "fp8_block_128x64"), "swiglu", 400, 192),
    (("fp8_block", "fp8_block_128x32"), "relu2", 384, 672),
    (("fp8_block_32x32", "fp8_block_32x32"), "swiglu", 288, 96),
    (("fp8_block", "fp8"), "swiglu", 272, 208),
    (("fp8", "fp8"), "swiglu", 2320, 176),
    (("nvfp4", "nvfp4"), "relu2", 400, 336),
    (("mxfp4", "int4_g32_zp"), "swiglu", 288, 160),
    (("int4_g128", "int4_g64_zp"), "swiglu", 384, 192),
]


def run(packed, x, ids, weights, **options):
    return nk.moe(x, *packed, ids, weights, out=poisoned(*x.shape, dtype=x.dtype, device=x.device), **options)


@pytest.fixture(autouse=True)
def has_fp8(device):
    if device == "cuda" and not current_target().has.fp8_mma:
        pytest.skip("needs FP8 MMAs")


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: "-".join(case[0]))
def test_matches_fp64_of_the_quantised_operands(case, device):
    """Low ids are popular, so groups have every size."""
    formats, activation, hidden, width = case
    dtype, experts = (torch.bfloat16, torch.float16)[LAYERS.index(case) % 2], 12 if device == "cuda" else 3
    layer = random_experts(experts, k_for(formats[0], hidden), width, formats, activation, device)
    packed = layer.pack(dtype, input_format="fp8")
    for load in (130, 500) if "4" in formats[0][:5] else (44, 130, 500)[: 3 if device == "cuda" else 1]:
        x = torch.randn(load * experts // 2, packed[0].shape[2], dtype=dtype, device=device)
        x *= torch.rand(len(x), 1, device=device) + 0.25
        ids, weights = random_routes(len(x), 2, experts, device, absent=0.1)
        layer.check_fp8(run(packed, x, ids, weights, activation=activation), x, ids, weights)


def test_a_calibrated_scale_is_used(device):
    """This one is so small that it clips, which no dynamic scale does."""
    layer = random_experts(3, 256, 128, "fp8", "swiglu", device)
    packed = layer.pack(input_format="fp8", input_scale=torch.full((3,), 0.003))
    x, (ids, weights) = torch.randn(99, 256, device=device).bfloat16(), random_routes(99, 2, 3, device)
    layer.check_fp8(run(packed, x, ids, weights), x, ids, weights, 0.003)


@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_few_tokens_keep_their_bits_and_bad_tokens_harm_no_other(format, device):
    layer = random_experts(3, 256, 128, format, "swiglu", device)
    plain, packed = layer.pack(), layer.pack(input_format="fp8")
    x, (ids, weights) = torch.randn(99, 256, device=device).bfloat16(), random_routes(99, 2, 3, device)
    few = x[:32], ids[:32], weights[:32]
    assert torch.equal(run(packed, *few), run(plain, *few))
    assert torch.equal(*(run(each, x, ids, weights, batch_invariant=True) for each in (packed, plain)))
    clean = run(packed, x, ids, weights)
    x[0], x[1, 3], x[2, 200] = 0, 1e4, torch.nan
    y = run(packed, x, ids, weights)
    assert torch.equal(y[3:], clean[3:]) and not y[0].any() and y[1].isfinite().all() and y[2].isnan().all()
    with pytest.raises(ValueError, match="both stacks need the same"):
        run((packed[0], plain[1]), x, ids, weights)
