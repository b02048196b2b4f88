"""The experts' kernels and their runner, on the CPU. Shapes are tiny and ragged in every dimension."""

import pytest
import torch

from nvrtc_kernels.ops.moe import runner as runner_module
from nvrtc_kernels.ops.moe.plan import Plan
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.moe.runner import Runner
from nvrtc_kernels.ops.moe.tilings import Skinny, Summing, Tiled, Wgmma
from tests.support.host_harness import KernelFault, host_gpu
from tests.support.oracle import DTYPES, poisoned, random_experts, random_routes

CASES = [
    # arch, formats, activation, dtype, H, I, tokens, plan
    ("sm_90a", "nvfp4", "swiglu_oai", "bf16", 144, 80, 26, Plan(Skinny(2, 8, 2, 2), Skinny(1, 8, 2, 1))),
    ("sm_80", "fp8_block", "swiglu", "fp16", 144, 80, 14, Plan(Skinny(3, 16, 3, 1), Skinny(4, 16, 2, 2))),
    ("sm_75", ("nvfp4", "int4_g128"), "relu2", "fp16", 144, 256, 20, Plan(Skinny(2, 24, 2, 2), Skinny(2, 24, 2, 1))),
    ("sm_90a", ("int4_g128_zp", "nvfp4"), "swiglu_oai", "bf16", 384, 80, 40, Plan(Wgmma(2, 48, 3), Wgmma(2, 48, 3))),
    ("sm_90a", "fp8_block", "relu2", "bf16", 144, 144, 24, Plan(Wgmma(1, 32), Wgmma(3, 32))),
    ("sm_80", ("fp8_block", "nvfp4"), "geglu", "fp16", 144, 80, 55, Plan(Tiled(64, 1, 3), Tiled(64, 1, 2))),
    ("sm_75", ("fp8", "mxfp8"), "relu2", "fp16", 144, 160, 24, Plan(Tiled(32, 1, 2), Tiled(32, 1, 2))),
]


def run_on_host(folder, arch, layer, x, ids, weights, out=None, plan=None, **options):
    """Without a plan, the call is batch-invariant and the rules choose."""
    up, down = layer.pack(x.dtype)
    dtype = next(name for name, dtype in DTYPES.items() if dtype == x.dtype)
    terms = {"limit": layer.limit, "has_bias": layer.up_bias is not None}
    problem = MoeProblem(*down.shape, up._format, down._format, layer.activation, dtype, plan is None, **terms)
    stacks = (up._tiles, up._scales, layer.up_bias), (down._tiles, down._scales, layer.down_bias)
    with host_gpu(arch, folder, **options):
        runner = Runner(problem, 0)
        runner.resolve(*ids.shape, plan)
        return runner.run(x, *stacks, ids, weights, out)


def check(folder, arch, formats, activation, dtype, hidden, width, tokens, plan, experts=5, **options):
    """Junk lies between the rows of x, and must stay between those of y. Expert 1 is empty."""
    dtype = DTYPES[dtype]
    terms = {
        "swiglu_oai": {"limit": 0.5, "biases": (dtype, torch.float32)},
        "geglu": {"biases": (torch.float32, dtype)},
    }
    layer = random_experts(experts, hidden, width, formats, activation, **terms.get(activation, {}))
    x = poisoned(tokens, hidden + 8, dtype=dtype, device="cpu")[:, :hidden].normal_()
    ids, weights = random_routes(tokens, 3, experts, absent=0.1)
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


@pytest.mark.parametrize(
    ("arch", "format", "activation", "width", "down"),
    [
        ("sm_90a", "fp8_block", "swiglu_oai", 336, Summing(2, 2, 3)),
        ("sm_75", "nvfp4", "relu2", 80, Summing(4, 2, 1)),
    ],
)
def test_the_second_gemm_can_do_the_sum_with_the_same_bits(arch, format, activation, width, down, folder):
    """The first token has more routes than the kernel takes at a time, and the last has none here."""
    biases = (None, None) if activation == "relu2" else (torch.float32, torch.float16)
    layer, x = random_experts(5, 80, width, format, activation, biases=biases), torch.randn(3, 80).half()
    ids, weights = random_routes(3, 19, 5, absent=0.1)
    ids[1, 1:], ids[2] = -1, 5
    plans = (Plan(Skinny(2, 8, 2, 2), each, sorts=False) for each in (down, Skinny(1, 8, 2, 1)))
    y, separate = (
        run_on_host(folder, arch, layer, x, ids, weights, poisoned(3, 80, dtype=x.dtype, device="cpu"), plan)
        for plan in plans
    )
    layer.check(y, x, ids, weights)
    assert torch.equal(y, separate)


def test_a_missing_proxy_fence_is_caught(folder):
    def plant(source):
        return source.replace("fence_proxy_async();\n    mbarrier_arrive(", "mbarrier_arrive(")

    with pytest.raises(KernelFault, match="no proxy fence"):
        check(folder, *next(case for case in CASES if isinstance(case[-1].up, Wgmma)), edit=plant)


def test_batch_invariant_bits_and_a_call_in_several_passes(folder, monkeypatch):
    """Passes of 18 tokens and of 1 take different kernels, and their blocks share the sort."""
    layer = random_experts(5, 144, 80, "nvfp4", "swiglu")
    x, (ids, weights) = torch.randn(19, 144).bfloat16(), random_routes(19, 2, 5, absent=0.1)
    x[18], ids[18], weights[18] = x[3], ids[3], weights[3]
    monkeypatch.setattr(runner_module, "tokens_per_pass", lambda problem, tokens, top_k: min(tokens, 18))
    monkeypatch.setattr(runner_module, "_ROUTES_PER_CTA", 8)
    y = run_on_host(folder, "sm_90a", layer, x, ids, weights)
    layer.check(y, x, ids, weights)
    assert y[3].any() and torch.equal(y[18], y[3])


@pytest.mark.parametrize("fault", ["one route's weight", "one output"])
def test_the_oracle_notices_a_small_fault(fault):
    layer = random_experts(5, 144, 80, "nvfp4", "swiglu")
    x, (ids, weights) = torch.randn(40, 144).bfloat16(), random_routes(40, 3, 5)
    terms, _ = layer.terms(x, ids, weights)
    layer.check(terms.sum(1).bfloat16(), x, ids, weights)
    terms[(7, 1) if fault == "one route's weight" else (7, slice(None), terms[7].sum(0).abs().argmax())] *= 1.1
    with pytest.raises(AssertionError, match="largest error"):
        layer.check(terms.sum(1).bfloat16(), x, ids, weights)
