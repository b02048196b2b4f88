"""Attention's results. On the CPU these test the reference; on a GPU, the kernels."""

import random
from itertools import product

import pytest
import torch

import nvrtc_kernels as nk
from tests.support.attention_oracle import FP8, Case

HEADS = {"mha": (6, 6), "gqa": (6, 2), "mqa": (6, 1)}
LENGTHS = [(1, 1), (1, 3), (2, 1), (1, 900), (3, 513), (64, 128), (128, 128), (113, 203), (203, 113), (256, 256)]
LENGTHS += [(129, 217), (307, 256), (511, 1), (640, 128), (20, 1400), (1023, 1024), (1024, 1023)]
RAGGED = [130, 1, 0, 77, 260, 3], [130, 700, 40, 0, 391, 2]
DECODE = [1] * 6, [2100, 1, 0, 129, 64, 700]


def ragged_around(length, count, generator):
    return [generator.randint(max(length - 20, 0), length) for _ in range(count - 1)] + [length]


def grid_cases(dims, heads, ver, dtype, longest=2000):
    generator, sizes = random.Random(0), [pair for pair in LENGTHS if max(pair) <= longest]
    for (queries, keys), mask, sinks in product(sizes, ("none", "causal", "window"), (None, dtype)):
        window = [generator.randrange(keys), generator.randrange(keys)] if mask == "window" else (None, None)
        options = {"causal": mask == "causal", "window_size": window, "ver": ver, "max_seqlen_q": None}
        lengths = ragged_around(queries, 3, generator), ragged_around(keys, 3, generator)
        yield Case(*lengths, HEADS[heads], dims, "packed", dtype, "cuda", options, sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("ver", [3, 4])
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("dims", [(128, 128), (128, 64), (192, 128)], ids=str)
def test_grid(dims, heads, ver, dtype):
    """102 cases each, and 918 for each `ver`; every one with and without splitting."""
    for case in grid_cases(dims, heads, ver, dtype):
        expected = case.expected()
        for num_splits in (1, 0):
            case.check(*case.run(num_splits=num_splits), expected)


@pytest.mark.parametrize(
    "dims", [(8, 8), (40, 72), (64, 64), (96, 96), (136, 200), (192, 192), (256, 256), (256, 8), (64, 512)], ids=str
)
def test_head_dims(dims, device, dtype):
    for lengths in (RAGGED, DECODE):
        Case(*lengths, (7, 1), dims, "cache", dtype, device, {"causal": True}).verify()


@pytest.mark.parametrize(
    ("dims", "layout", "fp8"),
    [((512, 512), 16, False), ((512, 512), 1, True), ((512, 512), "packed", False), ((264, 40), "cache", False)],
    ids=str,
)
def test_heads_wider_than_256(dims, layout, fp8, device, dtype):
    if dtype != torch.bfloat16:
        pytest.skip("Turing has too little shared memory")
    for lengths in (RAGGED, DECODE, ([3, 4], [300, 90]), ([40], [3000])):
        Case(*lengths, (8, 1), dims, layout, dtype, device, {"causal": True, "num_splits": 0}, fp8=fp8).verify()


@pytest.mark.parametrize("layout", ["cache", 1, 3, 16, 24, 48, 192])
def test_caches(layout, device, each_dtype):
    for lengths, mask in product((RAGGED, DECODE, ([5, 8], [300, 90]), ([40], [3000])), ({"causal": True}, {})):
        Case(*lengths, (8, 2), (128, 128), layout, each_dtype, device, mask).verify()


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "attention_chunk": 100},
        {"attention_chunk": 64, "window_size": (40, 7)},
        {"window_size": (0, 0)},
        {"window_size": (-1, 5)},
        {"window_size": (2**40, 2**40), "sm_margin": 120},
        {"causal": True, "window_size": (127, 50)},
        {"causal": True, "softcap": 4.0},
        {"softcap": 50.0, "softmax_scale": 0.3},
        {"causal": True, "softmax_scale": 0.0},
        {"causal": True, "softmax_scale": -0.1},
    ],
    ids=str,
)
def test_masks_and_scales(options, device, dtype):
    for lengths, sinks in product((RAGGED, DECODE, ([40], [3000])), (None, torch.float32)):
        Case(*lengths, (8, 2), (64, 64), 16, dtype, device, options, sinks).verify()


@pytest.mark.parametrize("ver", [3, 4])
@pytest.mark.parametrize("spread", [6, 40])
def test_scores_that_keep_rising_past_the_lazy_threshold(spread, ver, device, each_dtype):
    for lengths in (([300], [900]), DECODE):
        case = Case(*lengths, (8, 2), (64, 64), "cache", each_dtype, device, {"ver": ver}, spread=spread)
        for kv in case.kv:
            kv[..., :64] *= torch.linspace(0.05, 1.5, len(kv), device=device).view(-1, 1, 1)
        case.verify()


@pytest.mark.parametrize("ver", [3, 4])
@pytest.mark.parametrize("queries", [1, 50])
def test_scores_up_to_the_stated_limit_pick_their_largest_key(queries, ver, device, each_dtype):
    case = Case([queries], [900], (8, 2), (64, 64), "cache", each_dtype, device, {"ver": ver})
    scores = torch.einsum("qhgd,khd->qhgk", case.q[0].double().unflatten(1, (2, 4)), case.kv[0][..., :64].double())
    case.options["softmax_scale"] = 5e7 / float(scores.abs().max())
    torch.testing.assert_close(case.run()[0].double(), case.expected()[0], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_dense_batches(causal, device, dtype):
    for batch, queries, keys in ((3, 200, 200), (2, 90, 700), (2, 300, 100), (40, 1, 50), (9, 700, 700)):
        Case([queries] * batch, [keys] * batch, (8, 2), (64, 64), "dense", dtype, device, {"causal": causal}).verify()


def test_a_batch_of_hundreds(device, dtype):
    generator = random.Random(0)
    for most_queries in (1, 70):
        queries, keys = ([generator.randint(0, most) for _ in range(150)] for most in (most_queries, 400))
        Case(queries, keys, (8, 2), (64, 64), 16, dtype, device, {"causal": True}).verify()


@pytest.mark.parametrize(("dims", "layout"), [((128, 128), 1), ((64, 64), "cache"), ((208, 80), 80)], ids=str)
def test_fp8_cache(dims, layout, device, each_dtype):
    for lengths in (RAGGED, DECODE, ([40], [3000])):
        Case(*lengths, (8, 2), dims, layout, each_dtype, device, {"causal": True}, fp8=True).verify()


@pytest.mark.parametrize(("dims", "layout"), [((128, 128), 64), ((256, 256), 16), ((80, 48), 1)], ids=str)
def test_fp8_queries(dims, layout, device, each_dtype):
    for lengths in (RAGGED, DECODE, ([40], [3000])):
        Case(*lengths, (8, 2), dims, layout, each_dtype, device, {"causal": True}, fp8=True, fp8_q=True).verify()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_q", [False, True])
def test_an_fp8_prefill_keeps_the_small_probabilities_of_a_long_context(fp8_q, dtype):
    """One key has a score 16 above the others', and a value of 0. The rest, all positive, make the output."""
    if dtype == torch.float16:
        pytest.skip("e^-16 is subnormal in fp16, to which an fp16 call rounds its probabilities")
    q, kv = torch.ones(1, 70, 2, 64, device="cuda"), torch.rand(2, 1, 131072, 1, 64, device="cuda")
    kv[0] = kv[0] / 2 - 0.25
    kv[0, 0, 0], kv[1, 0, 0] = 2, 0
    k, v = kv.to(FP8)
    out = torch.empty_like(q, dtype=dtype)
    nk.flash_attn_with_kvcache(q.to(FP8 if fp8_q else dtype), k, v, num_splits=1, out=out)
    exact = (k[0, :, 0].double().sum(-1) / 8).softmax(0) @ v[0, :, 0].double()
    torch.testing.assert_close(out.double(), exact.expand_as(out), rtol=6e-3, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_random_mixes_of_decodes_drafts_and_prefills(seed, device, dtype):
    draw, longest = random.Random(seed), 20_000 if device == "cuda" else 500
    queries = [
        draw.choice([0, 1, 1, 1, 3, 8, 9, 40, 300][: 9 if i < 20 else 6]) for i in range(draw.choice([3, 40, 70]))
    ]
    keys = [int(longest ** draw.random()) for _ in queries]
    options = {"causal": True, "window_size": (draw.choice([-1, 900]), 0), "sm_margin": draw.choice([0, 100])}
    case = Case([*queries, 70], [*keys, longest], (8, 2), (64, 64), 16, dtype, device, options, torch.float32)
    case.verify(max_seqlen_q=None)
    assert all(map(torch.equal, case.run(), case.run()))


def test_every_fp8_code_is_read_exactly(device, each_dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    v = codes.masked_fill(codes & 127 == 127, 0).view(FP8).view(1, 1, 2, 128)
    for queries in (1, 100):
        q = torch.zeros(1, queries, 8, 128, dtype=each_dtype, device=device)
        out = nk.flash_attn_with_kvcache(q, v, v)
        assert torch.equal(out, v.to(each_dtype).repeat_interleave(4, 2).expand_as(out))


def test_fp8_queries_with_expanded_descales(device, dtype):
    """SGLang casts its queries too, and expands one scale to a batch that is not always the call's."""
    case = Case(*DECODE, (8, 2), (128, 128), 1, dtype, device, fp8=True)
    case.q = [q.to(FP8).to(dtype) for q in case.q]
    for name, value in (("q_descale", 1.0), ("k_descale", 0.7), ("v_descale", 1.3)):
        case.extra[name].fill_(value)
    function, (q, k, v), given = case.arguments()
    given |= {name: given[name][0, 0].expand(2, 2) for name in ("k_descale", "v_descale")} | {"q_descale": None}
    out = None if dtype == torch.bfloat16 else torch.empty_like(q)
    case.check(function(q.to(FP8), k, v, **given, out=out))


@pytest.mark.parametrize(("heads", "layout", "fp8"), [(16, 1, False), (128, 64, False), (20, 16, True)])
def test_absorbed(heads, layout, fp8, device, dtype):
    for lengths, num_splits in product((([1] * 4, [700, 1, 0, 129]), ([2, 1], [500, 70]), ([33, 9], [300, 9])), (0, 1)):
        options = {"causal": True, "num_splits": num_splits}
        Case(*lengths, (heads, 1), (64, 512), layout, dtype, device, options, fp8=fp8, absorbed=True).verify()


def test_one_split_gives_a_row_the_same_bits_in_any_call(device, dtype):
    case = Case([300, 50], [700, 90], (8, 2), (64, 64), 16, dtype, device, {"causal": True, "num_splits": 1}, spread=3)
    whole, _ = case.run()
    for token in (0, 131, 299):
        alone = Case([1], [401 + token], case.heads, case.dims, 16, dtype, device, case.options)
        alone.q, alone.kv = [case.q[0][token : token + 1]], [case.kv[0][: 401 + token]]
        assert torch.equal(alone.run()[0][0], whole[token])


def test_used_lengths_leave_other_rows_alone(device, dtype):
    case = Case([70, 0, 9], [100, 5, 31], (8, 2), (64, 64), "packed", dtype, device, {"causal": True})
    q, kv = case.junk(3, 80, 8, 64, dtype=dtype), case.junk(3, 120, 2, 128, dtype=dtype)
    for b in range(3):
        q[b, : case.q_lengths[b]], kv[b, : case.k_lengths[b]] = case.q[b], case.kv[b]
    starts = case.ints([0, 1, 2, 3])
    tensors = q.flatten(0, 1), *kv.flatten(0, 1).chunk(2, -1), 80 * starts, 120 * starts
    used = {"seqused_q": case.ints(case.q_lengths), "seqused_k": case.ints(case.k_lengths), "causal": True}
    real = (torch.arange(80, device=device) < used["seqused_q"][:, None]).flatten()
    out, lse = nk.flash_attn_varlen_func(*tensors, **used, return_softmax_lse=True)
    case.check(out[real], lse[:, real])
    assert not out[~real].any() and lse[:, ~real].isneginf().all()
    assert (nk.flash_attn_varlen_func(*tensors, **used, out=torch.full_like(out, 7))[~real] == 7).all()


@pytest.mark.parametrize("view", ["heads first", "odd offset", "odd stride", "columns apart", "expanded"])
def test_views(view, device, dtype):
    def rearranged(x):
        if view == "expanded":
            return x[:1].expand_as(x)
        if view == "odd offset":
            return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
        if view == "odd stride":
            return x.new_empty(*x.shape[:-1], 67)[..., :64].copy_(x)
        order = (1, 2) if view == "heads first" else (2, 3)
        return x.transpose(*order).contiguous().transpose(*order)

    for queries in (1, 150):
        case = Case([queries] * 2, [333] * 2, (8, 2), (64, 64), "dense", dtype, device, {"causal": True})
        case.q[1], case.kv[1] = (case.q[0], case.kv[0]) if view == "expanded" else (case.q[1], case.kv[1])
        q, k, v = map(rearranged, case.arguments()[1])
        out = None if view == "expanded" else rearranged(torch.full_like(q, torch.nan))
        result = nk.flash_attn_with_kvcache(q, k, v, causal=True, out=out)
        case.check((result if out is None else out).flatten(0, 1))


@pytest.mark.parametrize("alias", [0, 1, 2])
def test_out_may_be_an_input(alias, device, dtype):
    case = Case([600], [600], (2, 2), (64, 64), "dense", dtype, device)
    tensors = case.arguments()[1]
    assert nk.flash_attn_func(*tensors, out=tensors[alias]) is tensors[alias]
    case.check(tensors[alias][0])
