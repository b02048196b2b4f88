"""nk.linear with input_format="fp8", on the CPU reference and on the GPU."""

import copy
import pickle
import random

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.driver import current_target
from tests.support.oracle import (
    FP8_FORMATS,
    Weight,
    assert_fp8_sums,
    k_for,
    k_multiple,
    poisoned,
    random_weight,
)


@pytest.fixture
def fp8_device(device):
    if device == "cuda" and not current_target().has.fp8_mma:
        pytest.skip("needs FP8 MMAs")
    return device


def run(w, x, bias=None):
    return nk.linear(x, w, bias, out=poisoned(len(x), w.shape[0], dtype=w.dtype, device=w.device))


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_matches_fp64_of_the_quantised_operands(format, dtype, fp8_device):
    n, dtype = 1352 if fp8_device == "cuda" else 72, (dtype, torch.float16)[FP8_FORMATS.index(format) % 2]
    stored = random_weight(n, k_for(format, 672), format, fp8_device)
    w, bias = stored.pack(dtype, input_format="fp8"), torch.randn(n, dtype=dtype, device=fp8_device)
    for m in (129, 1100):
        x = torch.randn(m, w.shape[1], dtype=dtype, device=fp8_device)
        assert_fp8_sums(run(w, x, bias), stored.linear_fp8(x, bias))


@pytest.mark.parametrize(("format", "most"), [("fp8", 32), ("fp8_block", 32), ("nvfp4", 128), ("int4_g128", 128)])
def test_few_rows_and_invariant_calls_keep_their_bits(format, most, dtype, device):
    stored = random_weight(200, 256, format, device)
    plain, w = stored.pack(dtype), stored.pack(dtype, input_format="fp8")
    x = torch.randn(most + 1, 256, dtype=dtype, device=device)
    assert w.nbytes == plain.nbytes and (w.input_format, plain.input_format) == ("fp8", None)
    assert torch.equal(nk.linear(x[:most], w), nk.linear(x[:most], plain))
    assert torch.equal(nk.linear(x, w, batch_invariant=True), nk.linear(x, plain, batch_invariant=True))
    has_fp8 = device == "cpu" or current_target().has.fp8_mma
    assert torch.equal(nk.linear(x, w), nk.linear(x, plain)) != has_fp8


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "nvfp4"])
def test_every_activation_gets_the_code_and_scale_of_vllms_formula(format, each_dtype, fp8_device):
    """An identity matrix gives the quantised activations back. bf16 values meet many ties."""
    eye = torch.eye(272, device=fp8_device)
    if format == "nvfp4":
        codes = (eye[:, 0::2] * 2 + eye[:, 1::2] * 32).to(torch.uint8)
        stored = Weight(format, codes, torch.full((272, 17), 8.0, device=fp8_device).to(torch.float8_e4m3fn))
    else:
        stored = Weight(format, eye.to(torch.float8_e4m3fn), torch.ones((272,) if format == "fp8" else (3, 3)).to(eye))
    x = (torch.randn(300, 272, device=fp8_device) * torch.logspace(-4, 2, 300, device=fp8_device)[:, None]).to(
        each_dtype
    )
    for scale in (None, 0.01) if format != "fp8_block" else (None,):
        y, exact = (
            run(stored.pack(each_dtype, input_format="fp8", input_scale=scale), x),
            stored.linear_fp8(x, None, scale),
        )
        limits = torch.finfo(each_dtype)
        assert ((y - exact).abs() <= 0.51 * limits.eps * exact.abs().clamp(min=limits.tiny)).all()


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "mxfp4"])
def test_zeros_outliers_and_nan_harm_no_other_row(format, dtype, fp8_device):
    stored = random_weight(264, 1024, format, fp8_device)
    w, x = stored.pack(dtype, input_format="fp8"), torch.randn(200, 1024, dtype=dtype, device=fp8_device)
    clean = run(w, x)
    x[3], x[70, 5], x[71, 900], x[199, 17] = 0, 1e4, torch.nan, torch.inf
    y, others = run(w, x), [i for i in range(200) if i not in (3, 70, 71, 199)]
    assert torch.equal(y[others], clean[others])
    assert not y[3].any() and y[71].isnan().all() and not y[199].isfinite().any()
    assert_fp8_sums(y[70:71], stored.linear_fp8(x[70:71]))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8_block", "nvfp4", "mxfp4", "int4_g128"])
@pytest.mark.parametrize("device", ["cuda"])
def test_a_long_k_loses_nothing(format, fp8_device):
    stored = Weight(format, *nk.quantize(torch.randn(2304, 28672, device="cuda"), format))
    w, x = stored.pack(input_format="fp8"), torch.randn(2048, 28672, dtype=torch.bfloat16, device="cuda")
    exact = stored.linear_fp8(x)
    assert (run(w, x) - exact).norm() < 2e-3 * exact.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k", "format"), [(17408, 2048, "fp8_block"), (7168, 8192, "fp8"), (9000, 4096, "nvfp4")])
@pytest.mark.parametrize("device", ["cuda"])
def test_every_bucket_of_a_real_shard_is_repeatable_in_little_memory(n, k, format, fp8_device):
    stored = random_weight(n, k, format, "cuda")
    w = stored.pack(input_format="fp8")
    for m in (33, 64, 100, 129, 256, 300, 513, 2049)[3 * (format == "nvfp4") :]:
        x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        y = run(w, x)
        assert_fp8_sums(y, stored.linear_fp8(x))
        again, before = torch.empty_like(y), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        assert nk.linear(x, w, out=again) is again
        assert torch.cuda.max_memory_allocated() - before < 1.04 * m * k + 20e6
        assert torch.equal(again, y)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_formats_and_strides(seed, dtype, fp8_device):
    draw = random.Random(seed)
    format = ("fp8", "fp8_block")[seed // 2 % 2] if seed % 2 else draw.choice(FP8_FORMATS)
    n, k = (
        int(2 ** draw.uniform(0, 14 if fp8_device == "cuda" else 9)),
        int(2 ** draw.uniform(0, 7)) * k_multiple(format),
    )
    stored, m = random_weight(n, k, format, fp8_device), int(2 ** draw.uniform(7.1, 11))
    x_gap, y_gap = draw.choice([0, 1, 8]), draw.choice([0, 1, 2, 8])
    x = poisoned(m, k + x_gap, dtype=dtype, device=fp8_device)[:, x_gap:].normal_()
    canvas = poisoned(m + 1, n + y_gap, dtype=dtype, device=fp8_device)
    y = nk.linear(x, stored.pack(dtype, input_format="fp8"), out=canvas[:m, y_gap:])
    assert_fp8_sums(y, stored.linear_fp8(x))
    assert canvas[:, :y_gap].isnan().all() and canvas[m].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("input_format", [None, "fp8"])
def test_stream_k_in_graphs_and_on_two_streams_at_once(input_format, dtype):
    """This shape leaves most SMs without a tile of their own, so CTAs wait for each other."""
    w = random_weight(7168, 8192, "fp8", "cuda").pack(dtype, input_format=input_format)
    xs = torch.randn(2, 256, 8192, dtype=dtype, device="cuda")
    wanted, results = [nk.linear(x, w) for x in xs], []
    streams, graph = [torch.cuda.Stream() for _ in xs], torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(nk.linear(xs[turn % 2], w))
    torch.cuda.synchronize()
    assert all(torch.equal(y, wanted[turn % 2]) for turn, y in enumerate(results))
    x = xs[0].clone()
    with torch.cuda.graph(graph):
        ys = [nk.linear(x, w) for _ in range(3)]
    for turn in range(4):
        x.copy_(xs[turn % 2])
        graph.replay()
        assert all(torch.equal(y, wanted[turn % 2]) for y in ys)


@pytest.mark.parametrize("input_scale", [None, 0.02])
def test_copies_modules_and_compiled_calls_keep_the_option(input_scale, dtype, fp8_device):
    stored = random_weight(40, 128, "fp8", fp8_device)
    w = stored.pack(dtype, input_format="fp8", input_scale=input_scale)
    x = torch.randn(50, 128, dtype=dtype, device=fp8_device)
    y = nk.linear(x, w)
    assert_fp8_sums(y, stored.linear_fp8(x, None, input_scale))
    empty = random_weight(40, 128, "fp8", fp8_device).pack(dtype, input_format="fp8", input_scale=input_scale and 1.0)
    module = nk.QuantLinear(empty)
    module.load_state_dict(nk.QuantLinear(w).state_dict())
    for twin in (pickle.loads(pickle.dumps(w)), copy.deepcopy(w), module.weight):
        assert "FP8 activations" in repr(twin) and torch.equal(nk.linear(x, twin), y)
    assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(x), y)
    assert module.half().weight.input_format == "fp8"


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("fp8", {"input_format": "int8"}, 'input_format must be "fp8" or None, not .int8.'),
        ("int8_g128", {"input_format": "fp8"}, "int8 weights take no FP8 activations; these do: nvfp4, fp8, "),
        ("fp8_block", {"input_format": "fp8", "input_scale": 1.0}, "every 128 columns at run time; omit input_scale"),
        ("fp8", {"input_format": "fp8", "input_scale": 0.0}, "input_scale must be positive"),
        ("fp8", {"input_scale": 1.0}, 'or add input_format="fp8"'),
    ],
)
def test_a_bad_option_is_refused_by_name(format, options, cause):
    with pytest.raises((ValueError, nk.UnsupportedError), match=cause):
        random_weight(16, 128, format).pack(**options)


def test_explain_says_which_calls_get_fp8(monkeypatch):
    def gets_fp8(gpu, rows):
        explanation = nk.explain_linear(4096, 4096, "fp8", rows=rows, gpu=gpu, input_format="fp8", input_scale=True)
        return "FP8 activations" in repr(explanation)

    calls = [("h100", 32), ("h100", 33), ("a100", 999), ("l40s", 999), ("rtx5090", 999)]
    assert [gets_fp8(*call) for call in calls] == [False, True, False, False, False]
    monkeypatch.setenv("NVRTC_KERNELS_UNVALIDATED", "fp8")
    assert [gets_fp8(*call) for call in calls] == [False, True, False, True, True]
