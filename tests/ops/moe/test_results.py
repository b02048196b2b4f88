"""nk.moe's results and argument handling, on the CPU reference and on the GPU."""

import random

import pytest
import torch

import nvrtc_kernels as nk
from tests.support.oracle import FORMATS, integer_parts, k_for, k_multiple, poisoned, random_experts, random_routes
from tests.support.pairwise import EVERY_PAIR

gpu = pytest.mark.gpu
# With 8 experts and 2 choices, these reach every plan on every architecture.
TOKENS = (1, 5, 30, 80, 200, 1100)


def inputs(tokens, top_k, w_down, **options):
    experts, hidden, _ = w_down.shape
    x = torch.randn(tokens, hidden, dtype=w_down.dtype, device=w_down.device)
    return x, *random_routes(tokens, top_k, experts, w_down.device, **options)


def run_and_check(layer, packed, x, ids, weights, **options):
    out = poisoned(*x.shape, dtype=x.dtype, device=x.device)
    if x.is_cuda:  # the workspace will be carved from this
        torch.full((2**24,), -1, dtype=torch.int8, device="cuda")
    assert nk.moe(x, *packed, ids, weights, out=out, **layer.options, **options) is out
    layer.check(out, x, ids, weights, **options)
    return out


@pytest.mark.parametrize(
    ("format", "activation"),
    [
        (format, activation)
        for turn, format in enumerate(FORMATS)
        for activation in ("swiglu", "relu2")
        if EVERY_PAIR or not integer_parts(format) or (activation == "relu2") == (turn % 3 == 0)
    ],
)
def test_matches_fp64_at_a_width_that_fits_no_tile(format, activation, dtype, device):
    dtype = dtype if (FORMATS.index(format) + (activation == "relu2")) % 2 == 0 else torch.float16
    hidden, width = (k_for(format, size) for size in ((352, 672) if device == "cuda" else (96, 160)))
    layer = random_experts(8, hidden, width, format, activation, device)
    packed = layer.pack(dtype)
    for tokens in TOKENS if device == "cuda" else (1, 30):
        run_and_check(layer, packed, *inputs(tokens, 2, packed[1], absent=0.1))


@gpu
@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "width", "format", "activation"),
    [
        (512, 22, 1024, 672, "nvfp4", "relu2"),
        (128, 8, 2048, 768, "nvfp4", "swiglu"),
        (8, 4, 2880, 2880, "mxfp4", "swiglu"),
        (128, 8, 2048, 768, "int4_g128_zp", "swiglu"),
        (16, 8, 7168, 2048, "int4_g32", "swiglu"),
    ],
)
def test_real_layers(experts, top_k, hidden, width, format, activation, dtype):
    layer = random_experts(min(experts, 11), hidden, width, format, activation, "cuda")
    packed = layer.pack(dtype, experts)
    for tokens in (1, 16, 256, 4096):
        x, ids, weights = inputs(tokens, top_k, packed[1])
        y = nk.moe(x, *packed, ids, weights, activation=activation, out=torch.full_like(x, float("nan")))
        layer.check(y, x, ids % 11, weights)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_formats_and_strides(seed, dtype, device):
    draw = random.Random(seed)
    formats, dtype = (FORMATS[seed % 5], draw.choice(FORMATS)), draw.choice([dtype, torch.float16])
    hidden, width = (int(2 ** draw.uniform(0, 5.5)) * k_multiple(format) for format in formats)
    experts, top_k = int(2 ** draw.uniform(0, 5)), draw.choice([1, 3, 7, 40])
    layer = random_experts(experts, hidden, width, formats, draw.choice(["swiglu", "relu2"]), device)
    packed = layer.pack(dtype)
    for tokens in (draw.randint(2, 16), int(2 ** draw.uniform(4, 10))):
        x_gap, y_gap = draw.choice([0, 1, 8]), draw.choice([0, 1, 8])
        x = poisoned(tokens, hidden + x_gap, dtype=dtype, device=device)[:, x_gap:].normal_()
        canvas = poisoned(tokens + 1, hidden + y_gap, dtype=dtype, device=device)
        ids, weights = random_routes(tokens, top_k, experts, device, absent=0.1)
        ids, weights = ids.to(draw.choice([torch.int32, torch.int64])), weights.to(draw.choice([dtype, torch.float32]))
        if seed % 2:
            ids, weights = ids.T.contiguous().T, weights.T.contiguous().T
        options = {"activation": layer.activation, "out": canvas[:tokens, y_gap:], "batch_invariant": seed > 5}
        layer.check(nk.moe(x, *packed, ids, weights, **options), x, ids, weights, batch_invariant=seed > 5)
        assert canvas[:, :y_gap].isnan().all() and canvas[tokens].isnan().all()


@pytest.mark.parametrize("tokens", [1, 9, 70, 700])
def test_expert_parallel_routes(tokens, dtype, device):
    """36 local experts, the last six empty. Whatever weight an absent expert has, it adds nothing."""
    layer = random_experts(36, 128, 96, "nvfp4", "swiglu", device)
    packed = layer.pack(dtype)
    x = torch.randn(tokens, 128, dtype=dtype, device=device)
    ids, weights = random_routes(tokens, 8, 30, device, absent=0.4)
    ids[0, :3] = torch.tensor([36, -7, 2**32 + 1])
    weights[(ids < 0) | (ids >= 36)] = float("nan")
    assert run_and_check(layer, packed, x, ids, weights)[0].any()
    ids[-1] = -1
    assert not run_and_check(layer, packed, x, ids, weights)[-1].any()
    assert not run_and_check(layer, packed, x, ids.fill_(-1), weights).any()


@pytest.mark.parametrize("tokens", [16, 200, 900])
def test_every_token_chooses_one_expert(tokens, dtype, device):
    layer = random_experts(36, 128, 96, "nvfp4", "swiglu", device)
    packed = layer.pack(dtype)
    x, ids, weights = inputs(tokens, 8, packed[1])
    run_and_check(layer, packed, x, ids.fill_(35), weights)


@gpu
@pytest.mark.parametrize(("experts", "tokens", "top_k"), [(4096, 700, 8), (36, 9001, 22), (36, 70, 1024)])
def test_the_limits_and_calls_of_several_passes(experts, tokens, top_k, dtype):
    layer = random_experts(7, 128, 96, "nvfp4", "swiglu", "cuda")
    packed = layer.pack(dtype, experts)
    x, ids, weights = inputs(tokens, top_k, packed[1])
    layer.check(nk.moe(x, *packed, ids, weights), x, ids % 7, weights)


def ones(experts, n, k, global_scale, dtype, device, code=0x22, scale=0x38):
    """NVFP4 weights of 1 with block scales of 1, unless other bytes are given."""
    codes = torch.full((experts, n, k // 2), code, dtype=torch.uint8, device=device)
    return nk.pack_weight(codes, torch.full_like(codes[..., ::8], scale), global_scale, dtype=dtype)


@pytest.mark.parametrize("tokens", [2, 200])
def test_each_expert_and_each_half_keeps_its_global_scale(tokens, dtype, device):
    """Gates of 16 and 48, where the sigmoid is 1, beside ups of 32 and 4."""
    w_up = ones(2, 32, 16, torch.tensor([[1.0, 2.0], [3.0, 0.25]]), dtype, device)
    w_down = ones(2, 16, 16, torch.tensor([1 / 16, 1 / 32]), dtype, device)
    x, ids = torch.ones(tokens, 16, dtype=dtype, device=device), torch.arange(tokens, device=device)[:, None] % 2
    y = nk.moe(x, w_up, w_down, ids, torch.ones(tokens, 1, device=device))
    assert y.tolist() == [[512.0] * 16, [96.0] * 16] * (tokens // 2)


@pytest.mark.parametrize("tokens", [1, 200])
def test_global_scales_apply_before_narrowing(tokens, device):
    """Unscaled, both GEMMs' sums are far past fp16's range."""
    w_up, w_down = (ones(1, 128, 128, factor, torch.float16, device, 0x77, 0x7E) for factor in (2**-12, 2**-22))
    x = torch.ones(tokens, 128, dtype=torch.float16, device=device)
    y = nk.moe(x, w_up, w_down, x[:, :1].int() - 1, x[:, :1], activation="relu2")
    assert torch.equal(y, torch.full_like(x, 84**2 * 84 / 1024))


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_nan_tokens_do_not_reach_their_neighbours(activation, dtype, device):
    packed = random_experts(8, 352, 672, "nvfp4", activation, device).pack(dtype)
    for tokens in TOKENS[1:] if device == "cuda" else (8,):
        x, ids, weights = inputs(tokens, 2, packed[1])
        clean = nk.moe(x, *packed, ids, weights, activation=activation)
        x[1:] = float("nan")
        y = nk.moe(x, *packed, ids, weights, activation=activation)
        assert torch.equal(y[0], clean[0]) and y[1:].isnan().all()


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_no_tokens_give_an_empty_result_and_no_kernel(shape, dtype, device):
    packed, before = random_experts(3, 48, 80, "fp8", "swiglu", device).pack(dtype), nk.stats()
    x, ids = torch.empty(*shape, 48, dtype=dtype, device=device), torch.empty(*shape, 2, device=device).int()
    assert nk.moe(x, *packed, ids, ids.float()).shape == x.shape
    assert (nk.stats().compiles, nk.stats().disk_hits) == (before.compiles, before.disk_hits)


def test_leading_dimensions_and_outputs_over_inputs(dtype, device):
    packed = random_experts(36, 128, 96, "nvfp4", "swiglu", device).pack(dtype)
    x, ids, weights = inputs(12, 8, packed[1])
    weights = weights.to(dtype)
    y = nk.moe(x, *packed, ids, weights)
    folded = [tensor.unflatten(0, (3, 4)) for tensor in (x, ids, weights)]
    assert torch.equal(nk.moe(folded[0], *packed, *folded[1:]), y.view(3, 4, 128))
    assert torch.equal(nk.moe(x[5], *packed, ids[5], weights[5]), y[5])
    out = torch.empty_like(x)
    assert torch.equal(nk.moe(x, *packed, ids, out.view(-1)[:96].view(12, 8).copy_(weights), out=out), y)
    assert torch.equal(nk.moe(x, *packed, ids, weights, out=x), y)


@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "width", "format", "activation", "device"),
    [
        (8, 2, 352, 672, "fp8_block", "swiglu", "cpu"),
        pytest.param(8, 2, 352, 672, "fp8_block", "swiglu", "cuda", marks=gpu),
        pytest.param(512, 22, 1024, 672, "nvfp4", "relu2", "cuda", marks=gpu),
        pytest.param(128, 8, 2048, 768, "nvfp4", "swiglu", "cuda", marks=gpu),
        pytest.param(128, 8, 2048, 768, "int4_g128_zp", "swiglu", "cuda", marks=gpu),
    ],
)
def test_batch_invariant_tokens_have_the_bits_of_one_at_a_time(
    experts, top_k, hidden, width, format, activation, dtype, device
):
    packed = random_experts(7, hidden, width, format, activation, device).pack(dtype, experts)
    x, ids, weights = inputs(1500, top_k, packed[1], absent=0.1)

    def run(tokens):
        return nk.moe(x[tokens], *packed, ids[tokens], weights[tokens], activation=activation, batch_invariant=True)

    alone = torch.cat([run([token]) for token in range(18)])
    for tokens in (9, 18, 60, 150, 400, 1500) if device == "cuda" else (9, 18):
        order = torch.randperm(tokens)
        assert torch.equal(run(order)[order.argsort()][:18], alone[:tokens])


@gpu
def test_every_call_repeats_its_bits(dtype):
    """The sort puts an expert's routes in any order."""
    packed = random_experts(8, 352, 672, "nvfp4", "swiglu", "cuda").pack(dtype)
    for tokens in TOKENS:
        x, ids, weights = inputs(tokens, 2, packed[1])
        y, order = nk.moe(x, *packed, ids, weights), torch.randperm(tokens)
        assert all(torch.equal(nk.moe(x, *packed, ids, weights), y) for _ in range(10))
        assert torch.equal(nk.moe(x[order], *packed, ids[order], weights[order]), y[order])


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda a: {"w_up": a["x"]}, TypeError, "w_up must be a PackedWeight"),
        (lambda a: {"w_down": nk.pack_weight(*nk.quantize(torch.ones(32, 16)))}, ValueError, "w_down must be an .E"),
        (lambda a: {"activation": "gelu"}, ValueError, "activation must be one of swiglu, swiglu_oai, geglu, relu2"),
        (lambda a: {"activation": "relu2"}, ValueError, r"w_up must have shape \[3, 48, 32\], not \[3, 96, 32\]"),
        (lambda a: {"w_down": ones(4, 32, 48, 1.0, torch.float16, "cpu")}, ValueError, r"shape \[4, 96, 32\]"),
        (lambda a: {"w_down": ones(3, 32, 48, 1.0, torch.bfloat16, "cpu")}, TypeError, "w_up was packed for dtype"),
        (lambda a: {"w_down": a["w_down"].to("meta")}, ValueError, "w_down is on meta"),
        (lambda a: {"x": a["x"].bfloat16()}, TypeError, "pack it with dtype=torch.bfloat16"),
        (lambda a: {"x": a["x"][:, :16]}, ValueError, "K = 32"),
        (lambda a: {"topk_ids": [[0, 1]] * 5}, TypeError, "topk_ids must be a tensor"),
        (lambda a: {"topk_ids": a["topk_weights"]}, TypeError, "topk_ids must have dtype torch.int32 or"),
        (lambda a: {"topk_ids": a["topk_ids"][:4]}, ValueError, r"topk_ids must have shape \[5, 2\]"),
        (lambda a: {"topk_ids": a["topk_ids"][:, :0]}, ValueError, "last dimension must be from 1 to 1024"),
        (lambda a: {"topk_ids": a["topk_ids"].repeat(1, 513)}, ValueError, "last dimension must be from 1 to 1024"),
        (lambda a: {"topk_ids": a["topk_ids"].to("meta")}, ValueError, "topk_ids is on device meta"),
        (lambda a: {"topk_weights": a["topk_weights"][:, :1]}, ValueError, r"topk_weights must have shape \[5, 2\]"),
        (lambda a: {"topk_weights": a["topk_weights"].double()}, TypeError, "topk_weights must have dtype"),
        (lambda a: {"out": a["x"][:4]}, ValueError, r"out must have shape \[5, 32\]"),
        (lambda a: {"out": a["x"][:1].expand(5, 32)}, ValueError, "overlap"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, cause, device):
    w_up, w_down = (ones(3, n, k, 1.0, torch.float16, device) for n, k in ((96, 32), (32, 48)))
    x, ids, weights = inputs(5, 2, w_down)
    arguments = {"x": x, "w_up": w_up, "w_down": w_down, "topk_ids": ids, "topk_weights": weights}
    with pytest.raises(error, match=cause):
        nk.moe(**arguments | change(arguments))


def test_a_stack_is_not_a_linear_layer():
    stack = ones(3, 32, 48, 1.0, torch.float16, "cpu")
    for call in (lambda: nk.linear(torch.ones(1, 48).half(), stack), lambda: nk.QuantLinear(stack)):
        with pytest.raises(ValueError, match=r"only nk\.moe takes"):
            call()
    with pytest.raises(ValueError, match=r"preload\(w_up, w_down\)"):
        nk.preload(stack)
