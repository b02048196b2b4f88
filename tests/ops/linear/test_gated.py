"""Gated weights, whose activation is in the epilogue: against fp64, in every kind of kernel."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear import plan
from nvrtc_kernels.ops.linear.runner import Runner
from nvrtc_kernels.ops.linear.tilings import Skinny, Tiled
from nvrtc_kernels.ops.linear.wgmma import Wgmma
from nvrtc_kernels.ops.rowwise.activation import gated_activation
from tests.ops.mm_fp4.test_plans import built_well
from tests.support.host_harness import host_gpu
from tests.support.oracle import DTYPES, FORMATS, Experts, assert_rounded, k_for, poisoned, random_weight

Streamed = partial(Wgmma, depth=2, most_stages=3, persistent=True, streams=True)
ON_HOST = [
    # arch, format, dtype, N, K, rows, tiling, input_format
    ("sm_75", "nvfp4", "fp16", 42, 208, 7, Skinny(2, 8, 4, 1, 1, 1), None),
    ("sm_90a", "fp8_block_32x32", "bf16", 144, 272, 13, Skinny(3, 16, 2, 2, 2, 1), None),
    ("sm_80", "fp8_block_64x32", "fp16", 208, 144, 20, Tiled(2, 32, 3, 1), None),
    ("sm_90a", "fp8_block", "bf16", 272, 272, 35, Streamed(2, 16), None),
    ("sm_90a", "fp8_block_64x128", "bf16", 192, 272, 70, Streamed(1, 64, transposed_rows=128), "fp8"),
]


def activated(sums, activation):
    return Experts([], [], activation).activate(sums)


def relative(y, exact):
    return float((y.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("case", ON_HOST, ids=lambda case: f"{type(case[-2]).__name__}-{case[1]}")
def test_kernel_on_the_cpu(case, tmp_path):
    arch, format, dtype, n, k, m, tiling, inputs = case
    stored, activation = random_weight(n, k, format), "geglu" if dtype == "fp16" else "swiglu"
    w = stored.pack(DTYPES[dtype], gated=True, input_format=inputs)
    for gap, bias in ((8, torch.randn(n)), (3, torch.randn(n, dtype=w.dtype))):
        x, canvas = torch.randn(m, k, dtype=w.dtype), poisoned(m, n // 2 + gap, dtype=w.dtype, device="cpu")
        with host_gpu(arch, tmp_path):
            runner = Runner(LinearProblem(n, k, format, dtype, False, inputs, True, activation), 0)
            runner.resolve(m, tiling)
            y = runner.run(x, w._tiles, w._scales, bias, canvas[:, : n // 2])
        assert_rounded(y, activated((stored.linear_fp8 if inputs else stored.linear)(x, bias), activation))
        assert canvas[:, n // 2 :].isnan().all()


@pytest.mark.parametrize("format", FORMATS)
def test_packing_keeps_every_value_and_the_reference_joins_the_halves(format):
    k = k_for(format, 128)
    stored, x, bias = random_weight(272, k, format), torch.randn(3, k).bfloat16(), torch.randn(272)
    plain, w = stored.pack(), stored.pack(gated=True)
    for twin in (w, copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert twin.gated and torch.equal(nk.dequantize(twin), nk.dequantize(plain))
    expected, found = (nk.QuantLinear(each).state_dict() for each in (plain, w))
    assert all(
        torch.equal(found[name].flatten().view(torch.uint8), each.flatten().view(torch.uint8))
        for name, each in expected.items()
    )
    assert_rounded(nk.linear(x, w, bias, activation="swiglu"), activated(stored.linear(x, bias), "swiglu"))
    assert torch.equal(nk.linear(x, w, bias), nk.linear(x, plain, bias))


def test_a_reload_and_a_change_of_dtype_keep_it_gated():
    first, second = (random_weight(34, 64, "fp8") for _ in range(2))
    module, x = nk.QuantLinear(first.pack(gated=True), activation="geglu"), torch.randn(2, 64).half()
    module.load_state_dict(nk.QuantLinear(second.pack()).state_dict())
    assert_rounded(module.half()(x), activated(second.linear(x), "geglu"))


def test_with_four_bit_activations(device, dtype):
    stored, x = random_weight(64, 128, "nvfp4", device), torch.randn(3, 128, dtype=dtype, device=device)
    plain, w = (stored.pack(dtype, input_scale=0.01, gated=gated) for gated in (False, True))
    exact = activated(nk.linear(x, plain).double(), "swiglu")
    assert_rounded(nk.linear(x, pickle.loads(pickle.dumps(w)), activation="swiglu"), exact)


def test_compiled_it_gives_the_same_bits(device, dtype):
    w = random_weight(64, 64, "nvfp4", device).pack(dtype, gated=True)

    def both(x):
        return nk.linear(x, w, activation="geglu"), nk.linear(x, w)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (3, 5):
        x = torch.randn(2, rows, 64, dtype=dtype, device=device)
        assert all(map(torch.equal, compiled(x), both(x)))


def test_bad_arguments_name_the_cause():
    stored, x = random_weight(34, 64, "nvfp4"), torch.randn(2, 64).bfloat16()
    stack = nk.quantize(torch.randn(2, 32, 64))
    for call, message in [
        (lambda: nk.linear(x, stored.pack(), activation="swiglu"), "packed with gated=True"),
        (lambda: nk.QuantLinear(stored.pack(), activation="swiglu"), "packed with gated=True"),
        (lambda: nk.linear(x, stored.pack(gated=True), activation="relu"), "swiglu, geglu or None"),
        (lambda: nk.linear(x, stored.pack(gated=True), activation="geglu", out=x[:, :34]), r"shape \[2, 17\]"),
        (lambda: random_weight(33, 64, "nvfp4").pack(gated=True), "multiple of 2, not 33"),
        (lambda: random_weight(34, 64, "fp8_block").pack(gated=True), "multiple of 16, not 34"),
        (lambda: nk.pack_weight(*stack, gated=True), "for one matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(("gpu", "format", "inputs"), [("h100", "fp8_block", "fp8"), ("a100", "fp8_block", None)])
def test_it_takes_the_plain_layers_tilings_and_builds_without_spills(gpu, format, inputs):
    plain, target = LinearProblem(34816, 4096, format, input_format=inputs), gpu_target(gpu)
    layer = replace(plain, gated=True, activation="swiglu")
    for rows in (8, 32, 4096):
        served = layer if rows > 32 else layer.plain
        tiling = plan.choose_tiling(served, target, rows)
        assert tiling == plan.choose_tiling(served.ungated, target, rows)
        built_well(tiling.program(served, target))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "inputs", "n"),
    [
        ("nvfp4", None, 8202),
        ("int4_g128_zp", None, 9216),
        ("fp8_block", None, 8448),
        ("fp8_block", "fp8", 8448),
        ("fp8", "fp8", 8192),
    ],
)
@pytest.mark.parametrize("rows", [(1, 16, 30), (64, 200), (3000,)], ids=str)
def test_at_every_row_count_it_is_at_least_as_exact_as_separate_kernels(format, inputs, n, rows, dtype):
    stored, bias = random_weight(n, 1024, format, "cuda"), torch.randn(n, device="cuda")
    plain, w = (stored.pack(dtype, input_format=inputs, gated=gated) for gated in (False, True))
    for m in rows:
        x, out = torch.randn(m, 1024, dtype=dtype, device="cuda"), poisoned(m, n // 2, dtype=dtype, device="cuda")
        fp8 = "FP8 activations" in nk.explain_linear(n, 1024, format, rows=m, dtype=dtype, input_format=inputs).tiling
        exact = activated((stored.linear_fp8 if fp8 else stored.linear)(x, bias), "swiglu")
        y, sums = nk.linear(x, w, bias, activation="swiglu", out=out), nk.linear(x, plain, bias)
        separate = activated(sums.double(), "swiglu").to(dtype) if n % 16 else gated_activation(sums, "swiglu")
        assert relative(y, exact) <= relative(separate, exact) < 1e-2
        assert ((y.double() - exact).abs() <= 0.05 * (exact.abs() + exact.std())).all()


@pytest.mark.gpu
def test_a_rows_bits_do_not_depend_on_its_batch_and_no_activation_gives_the_halves(dtype):
    stored, x = random_weight(2050, 2048, "nvfp4", "cuda"), torch.randn(70, 2048, dtype=dtype, device="cuda")
    w = stored.pack(dtype, gated=True)
    whole = nk.linear(x, w, activation="geglu", batch_invariant=True)
    assert all(torch.equal(nk.linear(x[-m:], w, activation="geglu"), whole[-m:]) for m in (1, 9, 32))
    assert torch.equal(nk.linear(x[:3], w), nk.linear(x[:3], stored.pack(dtype)))
