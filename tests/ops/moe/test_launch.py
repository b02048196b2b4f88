"""Graphs, streams, threads and tracing all give what an eager call of nk.moe gives."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import nvrtc_kernels as nk
from tests.ops.linear.test_launch import captured
from tests.ops.moe.test_results import TOKENS, inputs
from tests.support.oracle import poisoned, random_experts, stacked

gpu = pytest.mark.gpu


def experts(dtype, device="cuda", width=672):
    layer = random_experts(8, 352, width, "nvfp4", "swiglu", device)
    return layer, layer.pack(dtype)


@gpu
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_a_graph_follows_new_routes_and_weights(tokens, dtype):
    """Its first use is inside the capture, where a wait for the GPU would be an error."""
    layer, packed = experts(dtype, width=128 + 16 * (tokens % 7))
    x, ids, weights = inputs(tokens, 2, packed[1])
    graph, y = captured(lambda: nk.moe(x, *packed, ids, weights))
    for absent in (0, 1, 0.2):
        for old, new in zip((x, ids, weights), inputs(tokens, 2, packed[1], absent=absent), strict=True):
            old.copy_(new)
        nk.moe(x.repeat(3, 1), *packed, ids.repeat(3, 1), weights.repeat(3, 1))
        graph.replay()
        layer.check(y, x, ids, weights)
        assert torch.equal(y, nk.moe(x, *packed, ids, weights))
        layer, _ = experts(dtype, width=128 + 16 * (tokens % 7))
        packed[0].copy_(*stacked(layer.ups))
        packed[1].copy_(*stacked(layer.downs))


@gpu
@pytest.mark.parametrize("tokens", TOKENS)
def test_a_chain_whose_every_input_was_just_written(tokens, dtype):
    """Each buffer is reused, so a kernel that read before its predecessor's end would see the last turn's values."""
    sources = [experts(dtype)[1] for _ in range(2)]
    packed, routes = experts(dtype)[1], [inputs(tokens, 2, sources[0][1], absent=0.2)[1:] for _ in range(3)]
    first, ids, weights = inputs(tokens, 2, packed[1])

    def chain(after_each=lambda: None):
        x, y, results = first.clone(), torch.empty_like(first), []
        for turn in range(12):
            for w, source in zip(packed, sources[turn % 2], strict=True):
                w._scales.copy_(source._scales / 2)
                torch.bitwise_or(source._tiles, 0, out=w._tiles)
            torch.add(routes[turn % 3][1], 0, out=weights)
            torch.add(routes[turn % 3][0], 0, out=ids)
            nk.moe(x, *packed, ids, weights, out=y)
            after_each()
            nk.moe(y, *packed, *routes[(turn + 1) % 3], out=x)
            after_each()
            results.append(x.clone())
            x.add_(first).clamp_(-2, 2)
        return torch.stack(results)

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all() and expected.any() and torch.equal(chain(), expected)
    graph, results = captured(chain)
    for _ in range(10):
        graph.replay()
        assert torch.equal(results, expected)


@gpu
@pytest.mark.parametrize("tokens", [5, 200])
def test_two_streams_at_once(tokens, dtype):
    _, packed = experts(dtype)
    batches = [inputs(tokens, 2, packed[1]) for _ in range(2)]
    expected, results = [nk.moe(x, *packed, *routes) for x, *routes in batches], []
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                torch.cuda._sleep(10_000_000)  # both queues fill before either runs
            x, *routes = batches[turn % 2]
            results.append(nk.moe(x, *packed, *routes))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[turn % 2]) for turn, y in enumerate(results))


@gpu
def test_fresh_threads(dtype):
    layer, packed = experts(dtype, width=80)
    batches = [inputs(3 + thread, 2, packed[1]) for thread in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda batch: [nk.moe(batch[0], *packed, *batch[1:]) for _ in range(30)][-1], batches)
    for y, batch in zip(results, batches, strict=True):
        layer.check(y, *batch)


@gpu
def test_after_preload_no_call_compiles_or_reads_the_disk(dtype):
    _, packed = experts(dtype, width=112)
    nk.preload(*packed)
    before = nk.stats()
    for tokens in TOKENS:
        x, ids, weights = inputs(tokens, 2, packed[1])
        nk.moe(x, *packed, ids, weights)
    assert (nk.stats().compiles, nk.stats().disk_hits) == (before.compiles, before.disk_hits)


def test_torch_compile_with_dynamic_tokens(dtype, device):
    _, packed = experts(dtype, device)

    def model(x, ids, weights, out):
        hidden = nk.moe(x, *packed, ids, weights).clamp(0, 1)  # which keeps fp16 from overflowing
        nk.moe(hidden, *packed, ids, weights, out=out)
        return out * 2

    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (17, 3, 200):
        batch = inputs(tokens, 2, packed[1])
        outs = [poisoned(tokens, 352, dtype=dtype, device=device) for _ in range(2)]
        assert torch.equal(compiled(*batch, outs[0]), model(*batch, outs[1]))
        assert torch.equal(*outs)
    assert backend.frame_count == 1


def test_a_tracer_sees_the_op(dtype, device):
    _, packed = experts(dtype, device)
    traced = make_fx(lambda x, ids, weights: nk.moe(x, *packed, ids, weights))(*inputs(3, 2, packed[1]))
    assert "nvrtc_kernels.moe" in traced.code
    x, ids, weights = inputs(3, 2, packed[1])
    assert torch.equal(traced(x, ids, weights), nk.moe(x, *packed, ids, weights))
