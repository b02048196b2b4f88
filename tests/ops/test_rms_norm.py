"""nk.rms_norm: on the CPU its reference and its kernel's own source, and on a GPU the kernel."""

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.rowwise import op
from nvrtc_kernels.ops.rowwise.plan import NormProblem, programs
from nvrtc_kernels.ops.rowwise.runner import launch_norm, norm_kernel
from tests.command.test_command import command
from tests.ops.mm_fp4.test_plans import built_well
from tests.support.fp4_oracle import captured
from tests.support.host_harness import host_gpu
from tests.support.oracle import poisoned
from tests.support.processes import run


@pytest.fixture
def poisoned_results(monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs).fill_(torch.nan))


def assert_norm(y, x, weight, eps, offset=0):
    """Within one rounding of the exact result."""
    x, info = x.double(), torch.finfo(y.dtype)
    exact = (
        (weight.double() + offset)
        * x
        / (torch.linalg.vector_norm(x, dim=-1) ** 2 / x.shape[-1] + eps).sqrt()[..., None]
    )
    assert y.is_contiguous() and ((y - exact).abs() <= 0.501 * info.eps * exact.abs().clamp(min=info.tiny)).all()


def check(k, rows, dtype, device):
    """Rows differ in size, one is zero, and junk lies between them."""
    x, residual = (poisoned(rows, k + gap, dtype=dtype, device=device)[:, :k].normal_() for gap in (8, 24))
    x *= torch.logspace(-3, 3, rows, device=device)[:, None]
    x[rows // 2] = 0
    for weight, offset in ((torch.randn(k, dtype=dtype, device=device), 0), (torch.randn(k, device=device), 1)):
        assert_norm(nk.rms_norm(x, weight, 1e-5, weight_offset=offset), x, weight, 1e-5, offset)
        y, total = nk.rms_norm(x, weight, residual=residual, weight_offset=offset)
        assert torch.equal(total, x + residual)
        assert_norm(y, total, weight, 1e-6, offset)
        assert torch.equal(nk.rms_norm(total[-1], weight, weight_offset=offset), y[-1])


@pytest.mark.parametrize("k", [8, 72, 128, 264, 2880, 4096, 16392, 32768])
def test_it_matches_fp64_and_a_rows_bits_depend_on_nothing_else(k, device, each_dtype, poisoned_results):
    check(k, 131, each_dtype, device)


@pytest.mark.parametrize(
    ("arch", "dtype", "k", "rows"),
    [("sm_75", torch.float16, 72, 19), ("sm_80", torch.bfloat16, 504, 5), ("sm_90a", torch.bfloat16, 1160, 3)],
)
def test_the_kernel_on_the_cpu(arch, dtype, k, rows, tmp_path, monkeypatch, poisoned_results):
    monkeypatch.setattr(op, "_reference", launch_norm)
    with host_gpu(arch, tmp_path):
        try:
            norm_kernel.cache_clear()
            check(k, rows, dtype, "cpu")
        finally:
            norm_kernel.cache_clear()


def test_any_layout_gives_the_same_bits_and_nan_keeps_to_its_row(device, dtype):
    qkv, weight = torch.randn(5, 6, 129, dtype=dtype, device=device), torch.randn(256, dtype=dtype, device=device)[::2]
    qkv[2, 1, 7] = torch.nan
    y = nk.rms_norm(heads := qkv[:, :4, 1:], weight)
    torch.testing.assert_close(y, nk.rms_norm(heads.contiguous(), weight.contiguous()), rtol=0, atol=0, equal_nan=True)
    assert y.isnan().any(-1).nonzero().tolist() == [[2, 1]] and nk.rms_norm(heads[:0], weight).shape == (0, 4, 128)


def test_torch_compile_gives_the_same_bits(device, dtype):
    def layer(x, residual):
        y, total = nk.rms_norm(x, weight, residual=residual)
        return nk.rms_norm(y, weight, 1e-3, weight_offset=1), total

    weight, compiled = torch.randn(256, device=device), torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (2, 7, 30):
        inputs = torch.randn(2, rows, 256, dtype=dtype, device=device)
        torch.testing.assert_close(compiled(*inputs), layer(*inputs), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_chain_with_linear_layers_replays_in_a_graph(dtype):
    w = nk.pack_weight(*nk.quantize(torch.randn(4096, 4096, device="cuda") / 64), format="nvfp4", dtype=dtype)
    x, weight = torch.randn(3, 4096, dtype=dtype, device="cuda"), torch.randn(4096, dtype=dtype, device="cuda")

    def chain(between=lambda: None):
        y = total = x
        for _ in range(8):
            y = nk.linear(y, w)
            between()
            y, total = nk.rms_norm(y, weight, residual=total)
            between()
        return y

    graph, y = captured(chain)
    for _ in range(20):
        x.normal_(), graph.replay()
        assert torch.equal(y, chain(torch.cuda.synchronize))


def test_bad_arguments_are_named(device, dtype):
    x = torch.randn(3, 64, dtype=dtype, device=device)
    for change, error, message in [
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"x": x.float()}, TypeError, "x must have dtype"),
        ({"x": x[0, 0]}, ValueError, "at least one dimension"),
        ({"x": x[:, :12], "weight": x[0, :12]}, ValueError, "a multiple of 8 from 8 to 32768, not 12"),
        ({"x": x[:1].expand(2**31, 64)}, ValueError, "the limit is"),
        ({"weight": x}, ValueError, "weight must have shape"),
        ({"weight": x[0].double()}, TypeError, "weight must have dtype"),
        ({"residual": x[:1]}, ValueError, "residual must have shape"),
        ({"eps": -1.0}, ValueError, "eps must be from 0"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"weight_offset": float("nan")}, ValueError, "weight_offset"),
    ]:
        with pytest.raises(error, match=message):
            nk.rms_norm(**{"x": x, "weight": x[0]} | change)


def test_a_backward_pass_is_refused(device, dtype):
    x = torch.randn(3, 64, dtype=dtype, device=device)
    for result in nk.rms_norm(x, x[0], residual=x.clone().requires_grad_()):
        with pytest.raises(nk.UnsupportedError, match="no backward pass"):
            result.sum().backward()


@pytest.mark.parametrize(("gpu", "k"), [("t4", 32768), ("a100", 128), ("h100", 7168), ("rtx5090", 24576)])
def test_it_builds_without_spills(gpu, k):
    built_well(*programs(NormProblem(k, "fp16"), gpu_target(gpu)))


def test_prewarm_builds_every_width_only_by_name(empty_cache):
    words = "prewarm", "--model", "llama-3.1-8b", "--gpu", "h100"
    assert "rms_norm" not in command(*words, "--dry-run")
    report = command(*words, "--ops", "rms_norm", "--json")
    assert 4096 in [shape["k"] for shape in report["shapes"]] and report["compiled"] == len(report["shapes"])
    assert "hidden_size" in command(*words, "--ops", "rms_norm", "--dry-run")


@pytest.mark.gpu
def test_a_prewarmed_norm_compiles_nothing_and_bench_times_it(empty_cache):
    command("prewarm", "--model", "llama-3.1-8b", "--ops", "rms_norm", "--dtype", "fp16")
    script = (
        "import torch, nvrtc_kernels as nk\nx = torch.ones(4096).half().cuda()\nprint(nk.rms_norm(x, x).max().item())"
    )
    assert float(run(script, NVRTC_KERNELS_JIT="0")) == 1
    (cell,) = command("bench", "--op", "rms_norm", "--rows", "9", "--dtype", "fp16", "--json")["cells"]
    assert set(cell["us"]) == {"ours", "torch"} and 0 < cell["errors"]["ours"] < 1e-3
