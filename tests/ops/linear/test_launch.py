"""Graphs, streams, threads and tracing all give what an eager call gives."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import nvrtc_kernels as nk
from tests.support.oracle import assert_rounded, poisoned, random_weight

gpu = pytest.mark.gpu


def layer(n, k, dtype, device="cuda"):
    stored = random_weight(n, k, "nvfp4", device)
    return stored, stored.pack(dtype)


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@gpu
@pytest.mark.parametrize("m", [2, 40])
def test_first_use_inside_a_capture(m, dtype, empty_cache):
    stored, w = layer(1000 + m, 528, dtype)
    x, compiles = torch.zeros(m, 528, dtype=dtype, device="cuda"), nk.stats().compiles
    graph, y = captured(lambda: nk.linear(x, w))
    assert nk.stats().compiles == compiles + 1
    x.normal_()
    graph.replay()
    assert_rounded(y, stored.linear(x))
    assert torch.equal(y, nk.linear(x, w))


@gpu
def test_a_graph_survives_large_calls_and_sees_reloads(dtype):
    _, w = layer(4096, 4096, dtype)
    x = torch.randn(4096, 4096, dtype=dtype, device="cuda")
    graph, y = captured(lambda: nk.linear(x[:1], w))
    nk.linear(x, w)
    graph.replay()
    assert torch.equal(y, nk.linear(x[:1], w))
    other = random_weight(4096, 4096, "nvfp4", "cuda")
    w.copy_(*other.tensors)
    graph.replay()
    assert_rounded(y, other.linear(x[:1]))


@gpu
@pytest.mark.parametrize("m", [1, 16, 40, 1100])
def test_a_chain_of_dependent_layers(m, dtype):
    """Two buffers take turns, so a kernel that starts early would read or overwrite the wrong one."""
    dense = [torch.randn(4096, 4096, device="cuda") / 64 for _ in range(3)]
    weights = [nk.pack_weight(*nk.quantize(w), dtype=dtype) for w in dense] * 8
    x = torch.randn(m, 4096, dtype=dtype, device="cuda")
    buffers = poisoned(2, m, 4096, dtype=dtype, device="cuda")

    def chain(after_each=lambda: None):
        y = x
        for index, w in enumerate(weights):
            y = nk.linear(y, w, out=buffers[index % 2])
            after_each()
        return y.clone()

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all() and torch.equal(chain(), expected)
    graph, y = captured(chain)
    for _ in range(10):
        graph.replay()
        assert torch.equal(y, expected)


@gpu
@pytest.mark.parametrize("m", [1, 40])
def test_a_call_right_after_its_weights_were_written(m, dtype):
    stored = [random_weight(4096, 4096, "nvfp4", "cuda") for _ in range(2)]
    packed, w = [each.pack(dtype) for each in stored], stored[0].pack(dtype)
    x = torch.randn(m, 4096, dtype=dtype, device="cuda")
    expected = [nk.linear(x, each) for each in packed]
    for turn in (1, 0, 1):
        assert torch.equal(nk.linear(x, stored[turn].pack(dtype)), expected[turn])
        assert torch.equal(nk.linear(x, w.copy_(*stored[turn].tensors)), expected[turn])

    def overwrite_and_call(turn):
        w._scales.copy_(packed[turn]._scales)
        torch.bitwise_or(packed[turn]._tiles, 0, out=w._tiles)
        return nk.linear(x, w)

    graph, results = captured(lambda: [overwrite_and_call(turn % 2) for turn in range(10)])
    graph.replay()
    assert all(torch.equal(y, expected[turn % 2]) for turn, y in enumerate(results))


@gpu
@pytest.mark.parametrize("m", [16, 40])
def test_two_streams_at_once(m, dtype):
    _, w = layer(4096, 4096, dtype)
    inputs = torch.randn(2, m, 4096, dtype=dtype, device="cuda")
    expected, results = [nk.linear(x, w) for x in inputs], []
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for turn in range(100):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                torch.cuda._sleep(10_000_000)  # both queues fill before either runs
            results.append(nk.linear(inputs[turn % 2], w))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[turn % 2]) for turn, y in enumerate(results))


@gpu
@pytest.mark.parametrize("m", [2, 40])
def test_fresh_threads(m, dtype):
    """With `out`, nothing before our launch gives the thread a context."""
    stored, w = layer(900 + m, 528, dtype)
    inputs = torch.randn(8, m, 528, dtype=dtype, device="cuda")
    outputs = poisoned(8, m, 900 + m, dtype=dtype, device="cuda")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda x, out: [nk.linear(x, w, out=out) for _ in range(50)], inputs, outputs))
    assert_rounded(outputs, stored.linear(inputs))


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_not_the_current_one(dtype):
    stored, w = layer(1352, 672, dtype, "cuda:1")
    x = torch.randn(3, 672, dtype=dtype, device="cuda:1")
    assert_rounded(nk.linear(x, w), stored.linear(x))
    assert torch.cuda.current_device() == 0


def test_torch_compile_with_dynamic_rows(dtype, device):
    _, w = layer(672, 672, dtype, device)
    module = nk.QuantLinear(w, torch.randn(672, dtype=dtype, device=device))

    def model(x, out):
        nk.linear(module(x).relu(), w, out=out)
        return out * 2

    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for m in (16, 17, 2, 40):
        x = torch.randn(m, 672, dtype=dtype, device=device)
        outs = [poisoned(m, 672, dtype=dtype, device=device) for _ in range(2)]
        assert torch.equal(compiled(x, outs[0]), model(x, outs[1]))
        assert torch.equal(*outs)
    assert backend.frame_count == 1


def test_a_tracer_sees_the_op(dtype, device):
    _, w = layer(672, 672, dtype, device)
    x, other = torch.randn(2, 3, 672, dtype=dtype, device=device)
    traced = make_fx(lambda x: nk.linear(x, w))(x)
    assert "nvrtc_kernels.linear" in traced.code
    assert torch.equal(traced(other), nk.linear(other, w))
