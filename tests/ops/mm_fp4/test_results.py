"""nk.mm_fp4 against W4A4 arithmetic in fp64, and in graphs, streams, threads and tracers."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nvrtc_kernels as nk
from nvrtc_kernels.ops.mm_fp4.op import preload
from tests.support.fp4_oracle import NAN, Operand, arguments, captured, product, random_alpha, random_operand
from tests.support.oracle import DTYPES, assert_rounded, poisoned

gpu = pytest.mark.gpu
QWEN = [(34816, 5120), (5120, 17408), (248320, 5120)]


def operands(m, n, k, device):
    return random_operand(m, k, device), random_operand(n, k, device), random_alpha(k, device=device)


def check(n, k, rows, dtype, device):
    inputs, b, alpha = operands(max(rows), n, k, device)
    exact = product(inputs, b, alpha)
    for m in rows:
        out = poisoned(m, n, dtype=dtype, device=device)
        assert nk.mm_fp4(*arguments(inputs[:m], b), alpha, dtype, out) is out
        assert_rounded(out, exact[:m])


@pytest.mark.parametrize(
    ("n", "k", "dtype"), [(1, 16, "fp16"), (24, 96, "bf16"), (137, 336, "fp16"), (672, 672, "bf16")]
)
def test_ragged_shapes(n, k, dtype, device):
    check(n, k, (1, 9, 17, 33, 300), DTYPES[dtype], device)


@gpu
@pytest.mark.parametrize(("n", "k"), [*QWEN, (4641, 4112)])
def test_large_layers(n, k):
    check(n, k, (1, 9, 16, 32, 50, 129, *([1100, 2500] if n < 10**5 else [])), torch.bfloat16, "cuda")


def test_every_code_times_every_scale_is_exact(device):
    """Row s has every code at scale s. Token j is 1 at k = j and 0 elsewhere; then the operands change places."""
    codes = torch.arange(0, 16, 2) + 16 * torch.arange(1, 16, 2)
    table = Operand(codes.byte().repeat(NAN, 1).to(device), torch.arange(NAN).byte()[:, None].to(device))
    ones = 2 * torch.eye(16, dtype=torch.uint8, device=device)
    picker = Operand(ones[:, 0::2] + 16 * ones[:, 1::2], ones.new_full((16, 1), 0x38))
    assert torch.equal(nk.mm_fp4(*arguments(picker, table)).double(), table.exact().T)
    assert torch.equal(nk.mm_fp4(*arguments(table, picker), None, torch.float16).double(), table.exact())


def test_the_smallest_scales_and_sums_beyond_fp16(device):
    for scales, factor in (((0, 8), 2.0**12), ((0x7E, NAN), 2.0**-22)):
        a, b = random_operand(9, 672, device, scales), random_operand(672, 672, device, scales)
        alpha = torch.tensor(factor, device=device)
        assert_rounded(nk.mm_fp4(*arguments(a, b), alpha), product(a, b, alpha))


@pytest.mark.parametrize("m", [8, 300])
def test_nan_stays_in_its_row_and_alpha_may_be_per_row(m, device):
    a, b, _ = operands(m, 672, 672, device)
    alpha = random_alpha(672, 2 * m, device)[::2]
    clean = nk.mm_fp4(*arguments(a, b), alpha)
    assert_rounded(clean, product(a, b, alpha))
    a.scales[1:, 5] = NAN
    y = nk.mm_fp4(*arguments(a, b), alpha)
    assert torch.equal(y[0], clean[0]) and y[1:].isnan().all()


@gpu
@pytest.mark.parametrize(("n", "k"), [(5120, 17408), (4641, 4112)])
def test_a_row_keeps_its_bits(n, k):
    a, b, alpha = operands(300, n, k, "cuda")
    whole = nk.mm_fp4(*arguments(a, b), alpha, batch_invariant=True)
    assert_rounded(whole, product(a, b, alpha))
    for first, m in ((0, 1), (299, 1), (5, 8), (3, 9), (100, 16), (7, 17), (200, 32)):
        assert torch.equal(nk.mm_fp4(*arguments(a[first : first + m], b), alpha), whole[first : first + m])


def test_layouts_dtypes_and_no_rows(device):
    a, b, alpha = operands(9, 672, 672, device)
    codes, weight, a_scales, b_scales = arguments(a, b)
    expected = nk.mm_fp4(codes, weight, a_scales, b_scales, alpha)

    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    fp4, fp8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
    for given in (
        (codes.view(fp4), weight.view(fp4), a_scales.view(fp8), b_scales.view(fp8)),
        (codes.T.contiguous().T, weight.contiguous(), a_scales.flatten(), b_scales.T),
        (shifted(codes), shifted(b.codes).T, shifted(a_scales), shifted(b_scales.T).T),
        (codes, weight, torch.cat([a_scales, a_scales]), b_scales),
    ):
        assert torch.equal(nk.mm_fp4(*given, alpha), expected)
    canvas = poisoned(672, 700, dtype=torch.bfloat16, device=device)
    for out in (canvas[:9, 1:673], canvas[:, 680:689].T):
        assert torch.equal(nk.mm_fp4(*arguments(a, b), alpha, out=out), expected)
    assert canvas.isfinite().sum() == 2 * expected.numel()
    on_its_input = canvas.view(torch.uint8).view(-1)[: codes.numel()].view(codes.shape).copy_(codes)
    out = canvas.view(-1)[: expected.numel()].view(9, 672)
    assert torch.equal(nk.mm_fp4(on_its_input, weight, a_scales, b_scales, alpha, out=out), expected)
    assert nk.mm_fp4(*arguments(a[:0], b), alpha).shape == (0, 672)


def test_the_arguments_are_flashinfers():
    names = "a b a_descale b_descale alpha out_dtype out block_size use_8x4_sf_layout backend use_nvfp4 enable_pdl"
    assert list(inspect.signature(nk.mm_fp4).parameters) == [*names.split(), "batch_invariant", "skip_check"]
    names = "input global_scale sf_vec_size sf_use_ue8m0 is_sf_swizzled_layout is_sf_8x4_layout"
    names += " is_global_scale_inversed enable_pdl backend nvfp4_4over6 batch_invariant"
    assert list(inspect.signature(nk.fp4_quantize).parameters) == names.split()


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"block_size": 32}, nk.UnsupportedError, "block_size"),
        ({"use_nvfp4": False, "block_size": 32}, nk.UnsupportedError, "use_nvfp4"),
        ({"use_8x4_sf_layout": True}, nk.UnsupportedError, "use_8x4_sf_layout"),
        ({"backend": "trtllm"}, nk.UnsupportedError, "trtllm"),
        ({"backend": "other"}, ValueError, "backend"),
        ({"out_dtype": torch.float32}, TypeError, "out_dtype"),
        ({"a": zeros(2, 32).half()}, TypeError, "a must have dtype"),
        ({"b": None}, TypeError, "b must be a tensor"),
        ({"b": zeros(24, 32)}, ValueError, r"weight's \.T"),
        ({"b": zeros(24, 32).T.to("meta")}, ValueError, "b is on device meta"),
        ({"a": zeros(2, 12), "b": zeros(24, 12).T}, ValueError, "multiple of 16"),
        ({"a_descale": zeros(2, 4)}, ValueError, "a_descale must hold 128 x 4"),
        ({"b_descale": zeros(128, 6)}, ValueError, "b_descale must hold 128 x 4"),
        ({"b_descale": zeros(128, 8)[:, :4]}, ValueError, "contiguous"),
        ({"alpha": 1.0}, TypeError, "alpha must be a tensor"),
        ({"alpha": torch.ones(1).double()}, TypeError, "alpha must have dtype"),
        ({"alpha": torch.ones(3)}, ValueError, "one for each"),
        ({"out": torch.ones(2, 24).half()}, TypeError, "out must have dtype"),
        ({"out": torch.ones(24).bfloat16().expand(2, 24)}, ValueError, "overlap"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, error, cause):
    good = {"a": zeros(2, 32), "b": zeros(24, 32).T, "a_descale": zeros(128, 4), "b_descale": zeros(128, 4)}
    with pytest.raises(error, match=cause):
        nk.mm_fp4(**good | options)


def test_torch_compile_with_dynamic_rows(device):
    _, b, alpha = operands(1, 672, 672, device)
    _, weight, _, b_scales = arguments(b, b)
    gain = torch.tensor([400.0], device=device)

    def model(x, out):
        a, a_scales = nk.fp4_quantize(x, gain)
        a, a_scales = nk.fp4_quantize(nk.mm_fp4(a, weight, a_scales, b_scales, alpha).relu(), gain)
        return 2 * nk.mm_fp4(a, weight, a_scales, b_scales, alpha, out=out)

    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for m in (16, 2, 40, 300):
        x = torch.randn(m, 672, dtype=torch.bfloat16, device=device)
        outs = [poisoned(m, 672, dtype=torch.bfloat16, device=device) for _ in range(2)]
        assert torch.equal(compiled(x, outs[0]), model(x, outs[1])) and torch.equal(*outs) and outs[0].any()
    assert backend.frame_count == 1


@gpu
@pytest.mark.parametrize("m", [2, 300])
def test_a_graph_captures_a_first_call_and_reads_every_operand_at_replay(m):
    a, b, alpha = operands(m, 1000 + m, 544, "cuda")
    given = [torch.zeros_like(tensor) for tensor in (*arguments(a, b), alpha)]
    graph, y = captured(lambda: nk.mm_fp4(*given))
    for tensor, value in zip(given, (*arguments(a, b), alpha), strict=True):
        tensor.copy_(value)
    graph.replay()
    assert_rounded(y, product(a, b, alpha))


@gpu
def test_threads_on_their_own_streams():
    a, b, alpha = operands(300, 4641, 4112, "cuda")
    calls = [arguments(a[:m], b) for m in (1, 9, 300, 200)]
    torch.cuda.synchronize()

    def work(given):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [nk.mm_fp4(*given, alpha) for _ in range(30)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    for given, repeats in zip(calls, results, strict=True):
        expected = nk.mm_fp4(*given, alpha)
        assert all(torch.equal(y, expected) for y in repeats)


@gpu
def test_after_preload_small_calls_load_nothing():
    preload(1234, 512, torch.float16, torch.device("cuda"))
    before = nk.stats().compiles + nk.stats().disk_hits
    check(1234, 512, (1, 8, 9, 16), torch.float16, "cuda")
    assert nk.stats().compiles + nk.stats().disk_hits == before
