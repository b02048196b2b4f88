"""nk.norm_linear has the bits of the two ops, whose own tests compare them with fp64."""

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.normed import quantize_in_norm
from nvrtc_kernels.ops.linear.runner import Runner
from nvrtc_kernels.ops.linear.tilings import Tiled
from nvrtc_kernels.ops.rowwise import plan
from nvrtc_kernels.ops.rowwise.runner import launch_norm, norm_kernel
from tests.ops.mm_fp4.test_plans import built_well
from tests.support.host_harness import host_gpu
from tests.support.oracle import assert_rounded, random_weight

# The format, K, and pack_weight's options.
LAYERS = {
    "16 bits": ("nvfp4", 1024, {"gated": True}),
    "by token": ("fp8", 4112, {"input_format": "fp8", "gated": True}),
    "calibrated": ("fp8", 208, {"input_format": "fp8", "input_scale": 0.004}),
    "by stage": ("fp8_block", 2704, {"input_format": "fp8"}),
    "narrow": ("fp8_block", 48, {"input_format": "fp8"}),
    "four bits": ("nvfp4", 256, {"input_scale": 0.01, "gated": True}),
}


def check(name, rows, dtype, device, call=nk.norm_linear):
    format, k, options = LAYERS[name]
    w, activation = random_weight(272, k, format, device).pack(dtype, **options), options.get("gated") and "swiglu"
    weight, bias = torch.randn(k, dtype=dtype, device=device), torch.randn(272, device=device)
    for m in rows:
        x, residual = torch.randn(2, 1, m, k + 8, dtype=dtype, device=device)[..., 8:]
        normed, total = nk.rms_norm(x, weight, 0.1, residual=residual, weight_offset=1)
        found = call(x, weight, w, bias, eps=0.1, residual=residual, weight_offset=1, activation=activation)
        assert torch.equal(found[0], nk.linear(normed, w, bias, activation=activation)) and torch.equal(found[1], total)
        assert torch.equal(call(x, weight, w), nk.linear(nk.rms_norm(x, weight), w))


@pytest.mark.parametrize("name", LAYERS)
def test_it_has_the_bits_of_the_two_ops(name, device, dtype):
    check(name, (0, 1, 2, 20, 77), dtype, device)


def test_compiled_it_has_them_too(device, dtype):
    check("by token", (3, 40), dtype, device, torch.compile(nk.norm_linear, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize(("format", "k"), [("fp8", 1104), ("fp8_block", 336), ("fp8_block", 48)])
def test_the_norm_that_quantises_on_the_cpu(format, k, tmp_path):
    stored, weight, (x, residual) = random_weight(24, k, format), torch.randn(k), torch.randn(2, 19, k).half()
    w = stored.pack(torch.float16, input_format="fp8")
    with host_gpu("sm_90a", tmp_path):
        runner = Runner(LinearProblem(24, k, format, "fp16", input_format="fp8"), 0)
        runner.resolve(len(x), Tiled(1, 32, 2, 1))
        y, total = quantize_in_norm(runner, x, w._tiles, w._scales, None, weight, 0.1, residual, 0)
        normed, _ = launch_norm(x, weight, 0.1, residual, 0)
    norm_kernel.cache_clear()
    assert torch.equal(total, x + residual)
    assert_rounded(y, stored.linear_fp8(normed))


def test_bad_arguments_name_the_cause():
    w, x = random_weight(32, 64, "nvfp4").pack(), torch.randn(2, 64).bfloat16()
    for options, message in [
        ({"residual": x[:1]}, "residual must have shape"),
        ({"activation": "swiglu"}, "gated=True"),
        ({"eps": -1.0}, "eps must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.norm_linear(x, x[0], w, **options)


@pytest.mark.parametrize("kind", ["token", "stage"])
def test_it_builds_without_spills(kind):
    for k in (128, 7168, 32768):
        built_well(*plan.programs(plan.NormProblem(k, "bf16", kind), gpu_target("h100")))
