import runpy

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.request import Request
from nvrtc_kernels.jit.target import gpu_target
from tests.command.test_command import command
from tests.support.oracle import poisoned
from tests.support.paths import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "rmsnorm.py"))
SILU = runpy.run_path(str(ROOT / "examples" / "silu_and_mul.py"))
AXPY = """
extern "C" __global__ void ${ name }(const ${ type }* x, ${ type }* y, float a, long long count) {
  const long long i = (blockIdx.y * gridDim.x + blockIdx.x) * 128 + threadIdx.x;
  const int pairs[1][2] = {{1, 2}};
#% if doubled
  a *= pairs[0][1];
#% endif
  if (i < count) y[i] += a * x[i];
}
"""
ARGS = {
    "x": nk.TensorArg(torch.float32, ("count",)),
    "y": nk.TensorArg(torch.float32, ("count",), writes=True),
    "a": "float32",
    "count": "int64",
}


def axpy(name="axpy", template=AXPY, args=ARGS, **params):
    return nk.CustomKernel(name, template, args, params={"type": "float", "doubled": True} | params, threads=128)


def test_prewarm_caches_by_parameters(empty_cache):
    assert [nk.prewarm(kernel, gpu="t4").compiled for kernel in (axpy(), axpy(), axpy(doubled=False))] == [1, 0, 1]
    assert len(list(empty_cache.glob("sm_75/axpy/doubled*-typefloat-*.cubin"))) == 2


def test_a_compile_error_shows_the_log_beside_the_source():
    with pytest.raises(nk.CompileError, match=r'(?s)identifier "oops" is undefined.*> +6 \|.*oops') as caught:
        nk.prewarm(axpy(template=AXPY.replace("a * x[i]", "oops")), gpu="h100")
    assert "a *= pairs" in str(caught.value)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("${ absent }", "'absent' is undefined"),
        ("\n#% if\n", "line 2"),
        ("${ name.__class__.__mro__ }", "unsafe"),
        ('#% include "types.cu.j2"\n', "TemplateNotFound"),
        ("__global__ void ${ name }() {}", 'no extern "C" __global__ function named axpy'),
        ("#include <vector>\n", "vector"),
    ],
)
def test_a_bad_template_is_refused_with_its_cause(template, cause):
    with pytest.raises(nk.CompileError, match=cause):
        nk.prewarm(axpy(template=template), gpu="h100")


@pytest.mark.parametrize(
    "options",
    [
        {"name": "../escape"},
        {"name": "k() {} void other"},
        {"type": "float* z) { asm(); } //"},
        {"type": "float\n"},
        {"type": "${ 7 * 7 }"},
        {"type": [1, "a;b"]},
        {"type": float("nan")},
        {"type": None},
        {"capability": 1},
        {"template": "x" * (2**20 + 1)},
        {"args": ARGS | {"a": "double"}},
        {"args": {"x": ARGS["x"]}},
    ],
    ids=lambda options: str(options)[:40],
)
def test_text_never_becomes_code_or_a_path(options):
    with pytest.raises((ValueError, TypeError)):
        axpy(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"options": ["--pre-include=x.h"]}, "--pre-include=x.h.* is not allowed"),
        ({"options": ["--gpu-architecture=sm_75"]}, "is not allowed"),
        ({"options": ["-DA=x;y"]}, "is not allowed"),
        ({"options": ["-G\n"]}, "is not allowed"),
        ({"options": "-G"}, "list of strings"),
        ({"options": ["-G"] * 65}, "64 items"),
        ({"include_folders": "folder"}, "list of paths"),
        ({"include_folders": ["absent"]}, "absent.* is not a folder"),
        ({"threads": (32, 33)}, "1024 in all"),
        ({"threads": (1, 1, 65)}, "64 in the third"),
        ({"threads": (1, 1, 1, 1)}, "one to three"),
        ({"threads": 0}, "positive"),
        ({"pdl": "yes"}, "pdl must be"),
    ],
)
def test_bad_settings_are_refused_by_name(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        nk.prewarm(nk.CustomKernel("axpy", AXPY, ARGS, params={"type": "float", "doubled": True}, **options), gpu="t4")


def test_pdl_needs_a_wait_even_if_the_same_source_is_cached(empty_cache):
    plain, early = (nk.CustomKernel("f", 'extern "C" __global__ void f() {}', ARGS, pdl=pdl) for pdl in (False, True))
    assert nk.prewarm(plain, gpu="h100").compiled == nk.prewarm(early, gpu="a100").compiled == 1
    with pytest.raises(nk.CompileError, match="never waits"):
        nk.prewarm(early, gpu="h100")


def test_a_spec_carries_every_setting(empty_cache, tmp_path):
    (tmp_path / "type.h").write_text("using real = REAL;")
    settings = {"threads": (32, 4), "options": ["-DREAL=float", "--use_fast_math"], "include_folders": [tmp_path]}
    kernel = nk.CustomKernel("f", f"#include <type.h>\n{AXPY}", ARGS, params={"type": "real", "doubled": 1}, **settings)
    spec = Request("custom", kernel._problem, gpu_target("t4")).to_json()
    assert command("prewarm", "--spec", spec, "--json")["compiled"] == nk.prewarm(kernel, gpu="t4").cached == 1


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x: {"x": x.half()}, TypeError, "x must be a tensor of dtype torch.float32"),
        (lambda x: {"y": x[:8]}, ValueError, r"y must have shape \[64\]"),
        (lambda x: {"count": 65}, ValueError, r"x must have shape \[65\]"),
        (lambda x: {"x": x.repeat(2)[::2]}, ValueError, "x must be contiguous"),
        (lambda x: {"x": x.repeat(2)[1:65]}, ValueError, "x must be aligned to 16"),
        (lambda x: {"y": x.to("meta")}, ValueError, "y is on device meta"),
        (lambda x: {"a": "1"}, TypeError, "a must be a number"),
        (lambda x: {"b": 1}, TypeError, "takes each of x, y, a, count"),
        (lambda x: {"grid": (1, 70_000)}, ValueError, "grid"),
        (lambda x: {"x": x.cpu(), "y": x.cpu()}, nk.UnsupportedError, "only on CUDA"),
    ],
)
def test_bad_calls_are_refused_by_name(change, error, cause, device):
    x = torch.zeros(64, device=device)
    with pytest.raises(error, match=cause):
        axpy()(**{"x": x, "y": x, "a": 1.0, "grid": 1} | change(x))


def test_tracing_keeps_the_call_and_its_write():
    kernel, graphs = axpy(), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return lambda *_: ()

    torch.compiler.reset()
    traced = torch.compile(
        lambda x, y: kernel(x, y, 0.5, grid=len(x) // 128), backend=backend, fullgraph=True, dynamic=True
    )
    for count in (256, 512):
        traced(torch.zeros(count), torch.zeros(count))
    assert len(graphs) == 1 and "nvrtc_kernels.custom" in graphs[0]


@pytest.mark.gpu
def test_eager_captured_and_compiled_calls_agree():
    kernel, (x, start) = axpy(), torch.randint(-99, 99, (2, 1000), device="cuda").float()

    def run(x, y):
        kernel(x, y, 1.5, grid=(4, 2))
        return y + 1

    graph, y = torch.cuda.CUDAGraph(), start.clone()
    with torch.cuda.graph(graph):
        replayed = run(x, y)
    graph.replay()
    compiled = torch.compile(run, fullgraph=True)
    for result in (replayed, run(x, start.clone()), compiled(x, start.clone())):
        assert torch.equal(result, start + 3 * x + 1)
    kernel(x, y, 1.5, grid=0)
    assert torch.equal(y + 1, replayed)


@pytest.mark.gpu
def test_arguments_that_differ_from_the_kernels_parameters_are_refused():
    x = torch.zeros(64, device="cuda")
    with pytest.raises(TypeError, match=r"\[8, 8, 4, 8\] bytes, but its arguments have \[8, 8, 4, 4\]"):
        axpy(args=ARGS | {"count": "int32"})(x, x, 1.0, grid=1)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [4096, 1000])
def test_the_rmsnorm_example(hidden):
    x, residual = torch.randn(2, 5, hidden, dtype=torch.bfloat16, device="cuda")
    weight, y = torch.randn_like(x[0]), poisoned(5, hidden, dtype=torch.bfloat16, device="cuda")
    total = x.double() + residual
    EXAMPLE["rmsnorm_kernel"](hidden)(x, residual, weight, y, 1e-6, grid=5)
    assert torch.equal(residual, total.bfloat16())
    exact = total / (total.square().mean(1, keepdim=True) + 1e-6).sqrt() * weight
    torch.testing.assert_close(y.double(), exact, rtol=2**-8 + 1e-5, atol=0)


def test_a_bool_is_traced_and_checked(device):
    x, y = (torch.zeros(2, width, dtype=torch.bfloat16, device=device) for width in (32, 16))
    kernel, graphs = SILU["silu_and_mul_kernel"](16), []
    with pytest.raises(TypeError, match="clamp must be a bool"):
        kernel(x, y, clamp=2, grid=1)
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph.code) or (lambda *_: ())  # noqa: E731
    torch.compile(lambda: kernel(x, y, clamp=True, grid=1), backend=backend, fullgraph=True)()
    assert "[2, 1]" in graphs[0]


@pytest.mark.gpu
@pytest.mark.parametrize("clamp", [False, True])
def test_the_silu_example_in_a_chain(clamp):
    """Each call reads what the one before it wrote."""
    wide, narrow = (SILU["silu_and_mul_kernel"](width) for width in (2000, 1000))

    def chain(x, y, z):
        wide(x, y, clamp=clamp, grid=3)
        narrow(y, z, clamp=clamp, grid=3)

    for run in (chain, torch.compile(chain, fullgraph=True)):
        x = 5 * torch.randn(10, 4000, dtype=torch.bfloat16, device="cuda")
        y, z = (poisoned(10, width, dtype=torch.bfloat16, device="cuda") for width in (2000, 1000))
        run(x, y, z)
        for given, result in ((x, y), (y, z)):
            gate, up = given.double().chunk(2, 1)
            gate, up = (gate.clamp(max=7), up.clamp(-7, 7)) if clamp else (gate, up)
            torch.testing.assert_close(result.double(), gate * gate.sigmoid() * up, rtol=2**-8 + 1e-5, atol=1e-20)


@pytest.mark.gpu
def test_a_block_has_three_dimensions():
    template = """extern "C" __global__ void f(int* y) {
      y[(threadIdx.z * 3 + threadIdx.y) * 5 + threadIdx.x] = 100 * blockDim.z + 10 * blockDim.y + blockDim.x; }"""
    y = torch.zeros(30, dtype=torch.int32, device="cuda")
    nk.CustomKernel("f", template, {"y": nk.TensorArg(torch.int32, writes=True)}, threads=(5, 3, 2))(y, grid=1)
    assert y.tolist() == [235] * 30
