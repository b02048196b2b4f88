"""The experts' kernels for FP8 activations, on the CPU. Shapes are tiny and ragged in every dimension."""

import pytest
import torch

from nvrtc_kernels.ops.moe.plan import Plan
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.moe.runner import Runner
from nvrtc_kernels.ops.moe.tilings import Tiled, Wgmma
from tests.support.host_harness import host_gpu
from tests.support.oracle import DTYPES, poisoned, random_experts, random_routes

TRANSPOSED, NARROW = Wgmma(2, 128, 3, 64), Wgmma(2, 32, 3, 32)
CASES = [
    # arch, formats, activation, dtype, H, I, tokens, both tilings
    ("sm_90a", ("fp8_block", "fp8_block_32x64"), "swiglu_oai", "bf16", 272, 160, 50, TRANSPOSED),
    ("sm_90a", ("int4_g128_zp", "fp8_block_64x32"), "swiglu", "fp16", 256, 80, 30, NARROW),
    ("sm_89", ("fp8_block_32x64", "nvfp4"), "relu2", "bf16", 144, 176, 30, Tiled(64, 1, 2)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0], *case[1]]))
def test_kernels_match_fp64(case, tmp_path):
    check(tmp_path, *case[:-1], Plan(case[-1], case[-1], fp8=True))


def check(folder, arch, formats, activation, dtype, hidden, width, tokens, plan, sms=2):
    terms = {"limit": 1.5, "biases": (torch.float32, DTYPES[dtype])} if activation == "swiglu_oai" else {}
    layer = random_experts(3, hidden, width, formats, activation, **terms)
    up, down = layer.pack(DTYPES[dtype], input_format="fp8")
    x = poisoned(tokens, hidden + 8, dtype=DTYPES[dtype], device="cpu")[:, :hidden].normal_()
    x *= torch.rand(tokens, 1) + 0.25
    ids, weights = random_routes(tokens, 3, 3, absent=0.1)
    with host_gpu(arch, folder, sms=sms):
        terms = {"limit": layer.limit, "has_bias": layer.up_bias is not None}
        runner = Runner(MoeProblem(3, hidden, width, *formats, activation, dtype, input_format="fp8", **terms), 0)
        runner.resolve(tokens, 3, plan)
        stacks = (up._tiles, up._scales, layer.up_bias), (down._tiles, down._scales, layer.down_bias)
        y = runner.run(x, *stacks, ids, weights, torch.full_like(x, torch.nan))
    layer.check_fp8(y, x, ids, weights)
