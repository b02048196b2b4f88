"""The experts' kernels and their runner, on the CPU. Shapes are tiny and ragged in every dimension."""

import pytest
from host_harness import host_gpu
from oracle import DTYPES, poisoned, random_experts, random_routes

from nvrtc_kernels.ops.moe.plan import Plan
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.moe.runner import Runner
from nvrtc_kernels.ops.moe.tilings import Skinny, Tiled, Wgmma

CASES = [
    # arch, formats, activation, dtype, H, I, tokens, plan
    ("sm_90a", "nvfp4", "swiglu", "bf16", 208, 80, 9, Plan(Skinny(2, 8, 2, 2), Skinny(1, 8, 2, 1))),
    ("sm_90a", ("mxfp4", "fp8"), "relu2", "bf16", 96, 48, 3, Plan(Skinny(1, 8, 2, 1, 3), Skinny(1, 8, 1, 1), False)),
    ("sm_80", "fp8_block", "swiglu", "fp16", 144, 80, 14, Plan(Skinny(3, 16, 3, 1), Skinny(4, 16, 2, 1))),
    ("sm_75", "nvfp4", "relu2", "fp16", 80, 144, 25, Plan(Skinny(2, 24, 2, 2, 1), Skinny(2, 24, 2, 1, 1))),
    ("sm_90a", "nvfp4", "swiglu", "bf16", 144, 80, 55, Plan(*[Wgmma(2, 64, most_stages=3, stagger=True)] * 2)),
    ("sm_90a", "fp8_block", "relu2", "fp16", 144, 144, 24, Plan(Wgmma(1, 32), Wgmma(3, 32))),
    ("sm_80", ("fp8_block", "nvfp4"), "swiglu", "bf16", 144, 80, 55, Plan(Tiled(64, 1, 3), Tiled(64, 1, 2))),
    ("sm_75", "mxfp8", "relu2", "fp16", 96, 160, 24, Plan(Tiled(32, 1, 2), Tiled(32, 1, 2))),
]


def run_on_host(folder, arch, layer, x, ids, weights, out=None, plan=None, **options):
    up, down = layer.pack(x.dtype)
    dtype = next(name for name, dtype in DTYPES.items() if dtype == x.dtype)
    problem = MoeProblem(*down.shape, up.format, down.format, layer.activation, dtype)
    with host_gpu(arch, folder, **options):
        runner = Runner(problem, 0)
        runner.resolve(*ids.shape, plan)
        return runner.run(x, (up._tiles, up._scales), (down._tiles, down._scales), ids, weights, out)


def check(folder, arch, formats, activation, dtype, hidden, width, tokens, plan, **options):
    """Junk lies between the rows of x, and must stay between those of y. Expert 1 is empty."""
    layer, dtype = random_experts(5, hidden, width, formats, activation), DTYPES[dtype]
    x = poisoned(tokens, hidden + 8, dtype=dtype, device="cpu")[:, :hidden].normal_()
    ids, weights = random_routes(tokens, 3, 5, absent=0.1)
    ids[ids == 1] = 0
    if activation == "relu2":
        ids, weights = ids.int(), weights.to(dtype)
    canvas = poisoned(tokens, hidden + 16, dtype=dtype, device="cpu")
    y = run_on_host(folder, arch, layer, x, ids, weights, canvas[:, :hidden], plan, **options)
    layer.check(y, x, ids, weights)
    assert canvas[:, hidden:].isnan().all()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("moe")


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{type(case[-1].up).__name__}-{case[0]}-{case[2]}")
def test_kernels_match_fp64(case, folder):
    check(folder, *case)
