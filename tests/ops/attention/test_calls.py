"""Attention as engines call it: edge cases that other libraries got wrong, merging, graphs, tracing, bad arguments."""

import threading

import pytest
import torch

import nvrtc_kernels as nk
from tests.support.attention_oracle import Case


@pytest.mark.parametrize("layout", ["cache", 16, 1, 128])
@pytest.mark.parametrize("num_splits", [0, 1])
def test_nan_in_unused_cache_slots_changes_no_bit(layout, num_splits, device, dtype):
    case = Case([1] * 4, [32, 64, 96, 48], (8, 2), (64, 64), layout, dtype, device, {"num_splits": num_splits})
    function, (q, k, v), given = case.arguments()
    assert v.isnan().any()
    out = function(q, k, v, **given)
    case.check(out)
    assert torch.equal(out, function(q, k.nan_to_num(0), v.nan_to_num(0), **given))


def test_a_neighbours_nan_stays_in_its_sequence(device, dtype):
    case = Case([70, 5, 200], [70, 9, 200], (8, 2), (64, 64), "packed", dtype, device)
    clean = case.run()[0]
    case.q[1], case.kv[1] = case.q[1] * torch.nan, case.kv[1] * torch.nan
    out = case.run()[0]
    assert out[70:75].isnan().all() and torch.equal(out[:70], clean[:70]) and torch.equal(out[75:], clean[75:])


@pytest.mark.parametrize("num_splits", [0, 1])
def test_rows_with_no_keys_get_zeros_written(num_splits, device, dtype):
    q, none = (torch.randn(2, length, 8, 64, dtype=dtype, device=device) for length in (3, 0))
    given = {"return_softmax_lse": True, "num_splits": num_splits}
    out, lse = nk.flash_attn_func(q, none[:, :, :2], none[:, :, :2], out=torch.full_like(q, 9), **given)
    assert not out.any() and lse.shape == (2, 8, 3) and lse.isneginf().all()
    for sinks in (None, torch.float32):
        case = Case([1, 2, 1, 2], [0, 2, 0, 2], (8, 2), (64, 64), "packed", dtype, device, sinks=sinks)
        out, lse = case.run(num_splits=num_splits)
        case.check(out, lse)
        assert not out[[0, 3]].any()


def test_no_queries(device, dtype):
    k = torch.randn(2, 5, 2, 64, dtype=dtype, device=device)
    out, lse = nk.flash_attn_func(k[:, :0], k, k, return_attn_probs=True)
    assert out.shape == (2, 0, 2, 64) and lse.shape == (2, 2, 0)
    starts = torch.zeros(1, dtype=torch.int32, device=device)
    assert nk.flash_attn_varlen_func(k[0, :0], k[0], k[0], starts, starts).shape == (0, 2, 64)


def test_a_window_includes_both_ends(device, dtype):
    v = torch.arange(8, device=device).to(dtype).view(1, 8, 1, 1).expand(1, 8, 2, 64)
    out = nk.flash_attn_func(v.new_zeros(1, 8, 8, 64), v, v, causal=True, window_size=(2, 0))
    assert out[0, :, 0, 0].tolist() == [0, 0.5, 1, 2, 3, 4, 5, 6]


def test_one_length_for_the_whole_cache(device, dtype):
    case = Case([2, 2], [50, 50], (8, 2), (64, 64), "cache", dtype, device, {"causal": True})
    case.verify(cache_seqlens=50)


def test_lengths_past_the_cache_are_clamped(device, dtype):
    case = Case([1, 1], [50, 50], (8, 2), (64, 64), "dense", dtype, device)
    case.check(nk.flash_attn_with_kvcache(*case.arguments()[1], cache_seqlens=case.ints([50, 10**9]))[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 16])
def test_the_last_pages_of_a_pool_past_2_to_the_31_elements(page_size, dtype):
    for queries in (1, 100):
        case = Case([queries], [200], (8, 2), (128, 128), page_size, dtype, "cuda", {"causal": True})
        function, (q, k, v), given = case.arguments()
        small = function(q, k, v, **given)
        pool = k.new_empty(2**31 // k[0].numel() + 2 * len(k), *k.shape[1:])
        pool[-2 * len(k) :] = torch.cat([k, v])
        given["page_table"] = given["page_table"] + len(pool) - 2 * len(k)
        assert torch.equal(function(q, pool[: -len(k)], pool[len(k) :], **given), small)


def test_merged_prefix_chunks_equal_one_call(device, dtype):
    """DeepSeek's prefill. The first request has no keys in the chunk."""
    whole = Case([40, 150], [40, 350], (6, 6), (192, 128), "packed", dtype, device, {"causal": True})
    new = Case([40, 150], [40, 150], (6, 6), (192, 128), "packed", dtype, device, {"causal": True})
    prefix = Case([40, 150], [0, 200], (6, 6), (192, 128), "packed", dtype, device)
    new.q, new.kv = whole.q, [whole.kv[0], whole.kv[1][200:]]
    prefix.q, prefix.kv = whole.q, [whole.kv[0][:0], whole.kv[1][:200]]
    (o_a, lse_a), (o_b, lse_b) = new.run(), prefix.run()
    out, lse = nk.merge_state(o_a, lse_a.T, o_b, lse_b.T)
    assert torch.equal(out[:40], o_a[:40]) and torch.equal(lse[:40], lse_a.T[:40])
    whole.check(out, lse.T)


def test_merging_empty_parts(device, each_dtype):
    o_a, o_b = torch.randn(2, 4, 3, 40, dtype=each_dtype, device=device)
    lse_a, lse_b = 5 * torch.randn(2, 4, 3, device=device)
    lse_a[0], lse_b[0], lse_a[1], lse_b[2] = -torch.inf, -torch.inf, torch.inf, -torch.inf
    o_a[:2], o_b[0], o_b[2] = torch.nan, torch.nan, torch.nan
    share = torch.sigmoid((lse_a[3] - lse_b[3]).double())[:, None]
    mixed = (share * o_a[3] + (1 - share) * o_b[3]).to(each_dtype)
    expected = torch.stack([torch.zeros_like(mixed), o_b[1], o_a[2], mixed])
    expected_lse = torch.stack([lse_b[0], lse_b[1], lse_a[2], torch.logaddexp(lse_a[3], lse_b[3])])
    for outputs in ((), (o_b, lse_b)):
        out, lse = nk.merge_state(o_a, lse_a, o_b, lse_b, *outputs)
        torch.testing.assert_close((out, lse), (expected, expected_lse))
        assert torch.equal(out[:3], expected[:3])
    assert out is o_b and lse is lse_b


@pytest.mark.gpu
@pytest.mark.parametrize(("page_size", "queries"), [(1, 1), (16, 1), (16, 40), (16, 600)])
def test_a_graph_replays_with_other_lengths_and_pages(page_size, queries, dtype):
    case = Case([queries] * 3, [100_000, 77, 1], (8, 2), (128, 128), page_size, dtype, "cuda", {"causal": True})
    function, (q, k, v), given = case.arguments()
    lengths, table, keys = given["cache_seqlens"], given["page_table"], case.kv
    pages = table.clone()
    lengths.fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = function(q, k, v, **given, return_softmax_lse=True)
    longest = 100_000 if queries < 100 else 5000
    for order, used in (((0, 1, 2), (0, 0, 0)), ((2, 1, 0), (1, 1, 1)), ((1, 0, 2), (77, longest, 0))):
        table.copy_(pages[list(order)]), lengths.copy_(case.ints(used)), out.fill_(torch.nan)
        graph.replay()
        case.k_lengths, case.kv = used, [keys[b][:length] for b, length in zip(order, used, strict=True)]
        case.check(out, lse)
        assert torch.equal(out, function(q, k, v, **given))


@pytest.mark.gpu
def test_streams_threads_and_chains_give_the_same_bits(dtype):
    """Each call reads what the one before has just written."""
    cases = [Case([n] * 9, [1500] * 9, (8, 2), (64, 64), 16, dtype, "cuda", {"causal": True}) for n in (1, 1200)]
    calls = [case.arguments() for case in cases]

    def chains(results, pause=lambda: None):
        for function, (q, k, v), given in calls:
            for _ in range(6):
                q = function(q, k, v, **given)
                pause()
            results.append(q)

    def on_own_stream(results):
        with torch.cuda.stream(torch.cuda.Stream()):
            chains(results)

    expected, *others = [], [], [], []
    chains(expected, torch.cuda.synchronize)
    threads = [threading.Thread(target=on_own_stream, args=(results,)) for results in others]
    [thread.start() for thread in threads], [thread.join() for thread in threads], torch.cuda.synchronize()
    torch.testing.assert_close(others, [expected] * 3, rtol=0, atol=0)


def test_torch_compile(device, dtype):
    def layer(q, k, v, out, given):
        first, lse = nk.flash_attn_with_kvcache(q, k, v, **given, return_softmax_lse=True, window_size=[30, None])
        nk.flash_attn_with_kvcache(q, k, v, **given, out=out, softmax_scale=0.1, ver=3)
        dense = nk.flash_attn_func(q[None], q[None], q[None], causal=True)[0]
        packed = nk.flash_attn_varlen_func(q, q, q, given["cu_seqlens_q"], given["cu_seqlens_q"])
        return *nk.merge_state(first, lse.T, dense, lse.T + 1), packed

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for lengths in (([3, 50], [90, 50]), ([2, 2, 7], [7, 300, 9])):
        _, tensors, given = Case(*lengths, (8, 2), (64, 64), 16, dtype, device, sinks=dtype).arguments()
        outs = [torch.full_like(tensors[0], torch.nan) for _ in range(2)]
        results = [function(*tensors, out, given) for function, out in zip((layer, compiled), outs, strict=True)]
        torch.testing.assert_close((results[0], outs[0]), (results[1], outs[1]), rtol=0, atol=0)


def test_hints_and_unused_arguments_are_accepted(device, dtype):
    case = Case([1, 200], [40, 300], (8, 2), (64, 64), 16, dtype, device, {"causal": True})
    off = {
        "k": None,
        "cache_leftpad": 0,
        "only_qv": False,
        "score_mod": None,
        "rel_bias_prep_cache": None,
        "softcap": None,
    }
    hints = {"max_seqlen_q": 1, "max_seqlen_k": 1, "num_splits": 8, "pack_gqa": False, "scheduler_metadata": object()}
    case.verify(cu_seqlens_k_new=case.ints([0, 40, 340]), **off, **hints)


def bad_calls(q, k, table):
    absent = ["score_mod", "sfq", "rel_bias", "only_qv"]
    yield from (({name: q}, nk.UnsupportedError, f"argument {name}$") for name in absent)
    yield {"casual": True}, TypeError, "casual"
    yield {"q": q.float()}, TypeError, "q must have dtype"
    yield {"q": None}, TypeError, "q must be a tensor"
    yield {"q": q[0]}, ValueError, "q must have shape"
    yield {"q": q[:, :, :3]}, ValueError, "3 query heads are not a multiple of the 2"
    yield {"q": q[..., :12], "k_cache": k[..., :12]}, ValueError, "head_dim must be a multiple of 8"
    yield {"k_cache": k[..., :32]}, ValueError, "k must have shape"
    yield {"k_cache": k.to(torch.float8_e5m2)}, TypeError, "k must have dtype"
    yield {"v_cache": k[:1]}, ValueError, "v must have shape"
    yield {"v_cache": k.to("meta")}, ValueError, "v is on device meta"
    yield {"page_table": table.long()}, TypeError, "page_table must have dtype torch.int32"
    yield {"page_table": table[:1]}, ValueError, "page_table must have shape"
    yield {"page_table": table[:, :1].expand(2, 2**26)}, ValueError, "the limit is"
    yield {"page_table": None}, ValueError, "k has a batch of 3"
    yield {"cache_seqlens": table[0, :1]}, ValueError, "cache_seqlens"
    yield {"cache_seqlens": 33}, ValueError, "the cache holds 32"
    yield {"cache_seqlens": [1, 2]}, TypeError, "cache_seqlens must be an integer"
    yield {"sinks": q[0, 0, :2, 0]}, ValueError, "sinks must have shape"
    yield {"k_descale": torch.ones(3, 2, device=q.device)}, ValueError, "k_descale must have shape"
    yield {"v_descale": 0.5}, TypeError, "v_descale must be a tensor"
    yield {"qv": q[..., :8]}, ValueError, "qv must have shape"
    yield {"out": q[:1].expand_as(q)}, ValueError, "overlap"
    yield {"out": q.float()}, TypeError, "out must have dtype"
    yield {"window_size": 5}, ValueError, "window_size must be a pair"
    yield {"window_size": (1.5, 0)}, TypeError, "window_size"
    yield {"softcap": -1.0}, ValueError, "softcap"
    yield {"softmax_scale": float("nan")}, ValueError, "softmax_scale"
    yield {"attention_chunk": -2}, ValueError, "attention_chunk"
    yield {"ver": 2}, ValueError, "ver must be from 3 to 4"


def test_bad_arguments_are_named(device, dtype):
    q, k = (torch.randn(*shape, 64, dtype=dtype, device=device) for shape in ((2, 1, 8), (3, 16, 2)))
    table = torch.zeros(2, 2, dtype=torch.int32, device=device)
    good = {"q": q, "k_cache": k, "v_cache": k, "page_table": table}
    assert nk.flash_attn_with_kvcache(**good).isfinite().all()
    for change, error, message in bad_calls(q, k, table):
        with pytest.raises(error, match=message):
            nk.flash_attn_with_kvcache(**good | change)
    with pytest.raises(ValueError, match="lse_a must have shape"):
        nk.merge_state(k[0], k[0, ..., 0].float().T, k[0], k[0, ..., 0].float())


def test_the_arguments_that_flash_attentions_own_tests_pass(dtype, device):
    q, k, v = torch.randn(3, 1, 9, 2, 64, dtype=dtype, device=device)
    expected = nk.flash_attn_with_kvcache(q, k, v, window_size=(3, 1))
    assert not torch.equal(nk.flash_attn_with_kvcache(q, k, v), expected)
    for window in (torch.tensor([3, 1]), tuple(torch.tensor([3, 1]))):
        found = nk.flash_attn_with_kvcache(q, k, v, window_size=window, rotary_seqlens=torch.tensor([5]))
        assert torch.equal(found, expected)
