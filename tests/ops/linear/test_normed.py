"""nk.norm_linear: against the separate ops, whose own tests compare them with fp64, and against fp64 itself."""

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.linked import run_linked
from nvrtc_kernels.ops.linear.normed import quantize_in_norm
from nvrtc_kernels.ops.linear.runner import Runner
from nvrtc_kernels.ops.linear.tilings import Skinny, Tiled
from nvrtc_kernels.ops.rowwise import plan
from nvrtc_kernels.ops.rowwise.runner import launch_norm, norm_kernel
from tests.ops.linear.test_gated import activated, relative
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


class Three:
    """A layer, a residual and a norm, and a gated layer. The tokens' sizes differ widely."""

    def __init__(self, formats, sizes, rows, dtype, device, norm_dtype=None):
        self.stored = [random_weight(sizes[i + 1], sizes[i], format, device) for i, format in enumerate(formats)]
        self.first, self.w = self.stored[0].pack(dtype), self.stored[1].pack(dtype, gated=True)
        scales = torch.logspace(-2, 2, rows, device=device)[:, None]
        self.x, self.residual = ((torch.randn(rows, width, device=device) * scales).to(dtype) for width in sizes[:2])
        self.biases = [torch.randn(width, device=device) / 50 for width in sizes[1:]]
        self.weight = torch.randn(sizes[1], dtype=norm_dtype or dtype, device=device)

    def exact(self):
        total = self.stored[0].linear(self.x, self.biases[0]) + self.residual
        normed = total / (total.square().mean(1, keepdim=True) + 1e-3).sqrt() * (self.weight.double() + 1)
        return activated(self.stored[1].linear(normed, self.biases[1]), "swiglu"), total

    def run(self, rows=slice(None), fused=True, call=nk.norm_linear, **options):
        x, first = self.x[rows], {"first": self.first, "first_bias": self.biases[0]}
        x, options = (x, options | first) if fused else (nk.linear(x, self.first, self.biases[0]), options)
        options |= {"eps": 1e-3, "residual": self.residual[rows], "weight_offset": 1, "activation": "swiglu"}
        return call(x, self.weight, self.w, self.biases[1], **options)

    def check(self, found):
        for each, exact, separate in zip(found, self.exact(), self.run(fused=False), strict=True):
            assert relative(each, exact) <= relative(separate, exact) < 1e-2
            assert max(map(relative, each, exact)) < 1.5e-2


@pytest.mark.parametrize(
    ("formats", "sizes"), [(("nvfp4", "int4_g128_zp"), (2048, 2560, 1026)), (("fp8_block", "fp8"), (4112, 528, 6144))]
)
def test_with_a_first_layer_it_is_at_least_as_exact_and_a_rows_bits_stay(formats, sizes, device, dtype):
    three = Three(formats, sizes, 32, dtype, device)
    three.check(whole := three.run())
    compiled = torch.compile(nk.norm_linear, fullgraph=True, backend="aot_eager")
    for rows, call in ((slice(31, 32), nk.norm_linear), (slice(3, 14), compiled), (slice(0), nk.norm_linear)):
        assert all(torch.equal(part, each[rows]) for part, each in zip(three.run(rows, call=call), whole, strict=True))
    three = Three(formats, sizes, 50, dtype, device)
    assert all(map(torch.equal, three.run(), three.run(fused=False)))
    few, many = three.run(slice(2), batch_invariant=True), three.run(batch_invariant=True)
    assert all(torch.equal(part, each[:2]) for part, each in zip(few, many, strict=True))


@pytest.mark.parametrize(
    ("arch", "rows", "tiling"),
    [("sm_90a", 13, Skinny(3, 16, 2, 2, 2, 1)), ("sm_80", 19, Skinny(2, 32, 4, 1, 2, 1, True))],
)
def test_two_linked_launches_on_the_cpu(arch, rows, tiling, tmp_path):
    three = Three(("nvfp4", "fp8"), (80, 592, 162), rows, torch.bfloat16, "cpu", torch.float32 if rows > 16 else None)
    layers = [(w._tiles, w._scales, bias) for w, bias in zip((three.first, three.w), three.biases, strict=True)]
    with host_gpu(arch, tmp_path):
        problems = LinearProblem(592, 80, "nvfp4"), LinearProblem(162, 592, "fp8", gated=True, activation="swiglu")
        for runner in (runners := [Runner(problem, 0) for problem in problems]):
            runner.resolve(rows, tiling)
        found = run_linked(runners, three.x, *layers, three.weight, 1e-3, three.residual, 1)
    three.check(found)


def test_bad_arguments_name_the_cause():
    w, x = random_weight(32, 64, "nvfp4").pack(), torch.randn(2, 64).bfloat16()
    for options, message in [
        ({"residual": x[:1]}, "residual must have shape"),
        ({"activation": "swiglu"}, "gated=True"),
        ({"eps": -1.0}, "eps must be"),
        ({"first": w}, "needs a residual"),
        ({"first": w, "residual": x}, r"residual must have shape \[2, 32\]"),
        ({"first_bias": x[0]}, "needs a first layer"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.norm_linear(x, x[0], w, **options)


@pytest.mark.parametrize("kind", ["token", "stage"])
def test_it_builds_without_spills(kind):
    for k in (128, 7168, 32768):
        built_well(*plan.programs(plan.NormProblem(k, "bf16", kind), gpu_target("h100")))
