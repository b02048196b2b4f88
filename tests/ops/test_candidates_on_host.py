"""Random candidates of tuning, on the CPU. The rule picks few of them, and `tune` checks each on only a few calls."""

import random
from functools import partial

import pytest

from nvrtc_kernels.jit.target import SHARED_BYTES, Target
from nvrtc_kernels.ops.attention.problem import AttentionProblem
from nvrtc_kernels.ops.attention.space import AttentionSpace
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.space import LinearSpace
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.moe.space import MoeSpace
from nvrtc_kernels.tools.tuning.bands import bands_of
from tests.ops.attention import test_on_host as attention
from tests.ops.linear import test_fp8_on_host as linear_fp8
from tests.ops.linear import test_on_host as linear
from tests.ops.moe import test_fp8_on_host as moe_fp8
from tests.ops.moe import test_on_host as moe
from tests.support.attention_oracle import Case
from tests.support.oracle import DTYPES, k_for
from tests.support.pairwise import EVERY_PAIR

pytestmark = pytest.mark.parametrize("seed", range(150 if EVERY_PAIR else 1))
FORMATS = ["nvfp4", "fp8", "fp8_block", "mxfp4", "int4_g128_zp", "int4_g32"]


def start(seed):
    draw = random.Random(seed)
    arch = draw.choice(["sm_75", "sm_80", "sm_89", "sm_90a", "sm_90a", "sm_90a"])
    dtype = "fp16" if arch == "sm_75" else draw.choice(["bf16", "fp16"])
    return draw, Target(arch, draw.choice([2, 3, 6]), SHARED_BYTES[arch]), dtype, draw.choice(FORMATS)


def pick(draw, spaces, top_k, most):
    """A candidate of a band, and a size in that band."""
    space = draw.choice(spaces)
    band = draw.choice([band for band in bands_of(space, top_k) if band.calls[0].size <= most])
    return (
        space.problem,
        draw.choice(space.candidates(band.name)),
        draw.randint(band.calls[0].size, band.calls[-1].size),
    )


def test_linear(seed, tmp_path):
    draw, target, dtype, format = start(seed)
    shape = draw.randint(17, 300), k_for(format, 32 * draw.randint(3, 24))
    spaces = LinearSpace.of(LinearProblem(*shape, format, dtype, input_format="fp8"), target)
    layer, tiling, rows = pick(draw, spaces[:1], 0, 32) if seed % 3 == 1 else pick(draw, spaces, 0, 300)
    if layer.input_format:
        linear_fp8.check(tmp_path, target.arch, format, dtype, *shape, rows, tiling, sms=target.sms)
    else:
        kernel = linear.build(tmp_path, target.arch, format, dtype, *shape, tiling, sms=target.sms)
        linear.check(kernel, format, dtype, *shape, rows, draw.choice([8, 3]))


def test_experts(seed, tmp_path):
    draw, target, dtype, format = start(seed)
    sizes = [k_for(format, 32 * draw.randint(2, 9)) for _ in range(2)]
    activation = draw.choice(["swiglu", "relu2", "swiglu_oai"])
    layer = MoeProblem(3, *sizes, format, format, activation, dtype, False, "fp8", has_bias=activation == "swiglu_oai")
    layer, plan, tokens = pick(draw, MoeSpace.of(layer, target), 3, 130)
    check = moe_fp8.check if layer.input_format else partial(moe.check, experts=3)
    check(tmp_path, target.arch, (format, format), activation, dtype, *sizes, tokens, plan, sms=target.sms)


def test_attention(seed, tmp_path):
    draw, target, dtype, _ = start(seed)
    dims = draw.choice([(64, 64), (128, 128), (96, 96), (192, 128), (32, 64), (256, 256), (64, 512)])
    heads, page_size, fp8 = draw.choice([(4, 1), (2, 2), (6, 2)]), draw.choice([0, 1, 16, 64]), draw.random() < 0.25
    absorbed = dims == (64, 512)
    space = AttentionSpace(AttentionProblem(*heads, *dims, dtype, fp8, page_size, absorbed=absorbed), target)
    tiling = draw.choice(space.candidates(band := draw.choice(space.bands())))
    lengths = ([1, 2, 0, 1], [700, 33, 5, 275]) if tiling.split else ([137, 0, 1, 20], [200, 9, 0, 17])
    options = {"causal": band != "unmasked prefill"}
    case = Case(*lengths, heads, dims, page_size or "cache", DTYPES[dtype], options=options, fp8=fp8, absorbed=absorbed)
    with attention.on_host(target.arch, tmp_path, tiling, sms=target.sms):
        case.verify()
