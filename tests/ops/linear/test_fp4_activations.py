"""Weights packed with an input_scale."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

import nvrtc_kernels as nk
from tests.support.fp4_oracle import captured, quantized
from tests.support.oracle import DTYPES, assert_rounded, poisoned, random_weight, stacked
from tests.support.paths import GOLDEN, STORED

INPUT_SCALE = 0.0021


def layer(n, k, dtype=torch.bfloat16, device="cpu"):
    stored = random_weight(n, k, "nvfp4", device)
    return stored, nk.pack_weight(*stored.tensors, dtype=dtype, input_scale=INPUT_SCALE)


def exact(stored, x, bias=None, input_scale=INPUT_SCALE):
    scale = torch.tensor(input_scale)
    return stored.linear(quantized(x, float(1 / scale)).exact().view(x.shape) * float(scale), bias)


@pytest.mark.parametrize(("n", "k", "dtype"), [(137, 336, "fp16"), (672, 672, "bf16")])
def test_matches_fp64_with_a_scale_per_row_and_bias(n, k, dtype, device):
    dtype = DTYPES[dtype]
    stored, w = layer(n, k, dtype, device)
    for rows, bias_dtype in (((), dtype), ((3, 3), torch.float32), ((300,), dtype)):
        x, bias = torch.randn(*rows, k, dtype=dtype, device=device), torch.randn(n, dtype=bias_dtype, device=device)
        y = nk.linear(x, w, bias)
        assert_rounded(y, exact(stored, x, bias))
        assert torch.equal(nk.linear(x, w, bias, out=poisoned(*rows, n, dtype=dtype, device=device)), y)
    assert nk.linear(x[:0], w).shape == (0, n)
    assert torch.equal(nk.linear(x, w, batch_invariant=True)[7:8], nk.linear(x[7:8], w))
    assert torch.equal(nk.linear(x.T.contiguous().T, w), nk.linear(x, w))


def test_fused_shards_keep_their_global_scales(device):
    shards = [random_weight(n, 336, "nvfp4", device) for n in (100, 37)]
    shards[0].global_scale, shards[1].global_scale = torch.tensor([[1e-3], [1e-4]], device=device)
    fused = nk.fuse_shards([shard.tensors for shard in shards])
    w = nk.pack_weight(*fused, dtype=torch.float16, input_scale=torch.tensor([INPUT_SCALE] * 2))
    x = torch.randn(9, 336, dtype=torch.float16, device=device)
    assert_rounded(nk.linear(x, w), torch.cat([exact(shard, x) for shard in shards], 1))


def test_every_way_of_copying_keeps_the_weight_and_its_input_scale(device):
    stored = random_weight(137, 336, "nvfp4")
    stored.weight_scale.view(torch.uint8)[::3] |= 0x80
    w = nk.pack_weight(*stored.tensors, dtype=torch.float16, input_scale=INPUT_SCALE)
    assert torch.equal(nk.dequantize(w), nk.dequantize(stored.pack())) and "input_scale" in repr(w)
    state = nk.QuantLinear(w).state_dict()
    assert list(state) == ["weight", "weight_scale", "weight_scale_2", "input_scale"]
    blank = nk.pack_weight(*random_weight(137, 336, "nvfp4").tensors, dtype=torch.float16, input_scale=5.0)
    loaded, assigned = nk.QuantLinear(blank), nk.QuantLinear(blank).to("meta")
    loaded.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    recast = nk.QuantLinear(w).bfloat16().half()
    x = torch.randn(9, 336, dtype=torch.float16)
    for twin in (w, copy.deepcopy(w), pickle.loads(pickle.dumps(w)), loaded.weight, assigned.weight, recast.weight):
        assert_rounded(nk.linear(x.to(device), twin.to(device)).cpu(), exact(stored, x))


def test_there_is_one_packed_copy():
    assert layer(1024, 4096)[1].nbytes == 1024 * 4096 * 9 // 16 + 4 * 1025


def test_pickled_weight_format_2():
    w = torch.load(STORED / "weight-2.pt", weights_only=False)
    assert torch.equal(nk.dequantize(w), load_file(GOLDEN / "modelopt_nvfp4_edge.safetensors")["dequant_f32"])
    assert nk.QuantLinear(w).state_dict()["input_scale"] == 0.125


def test_reloading(device):
    (_, w), other = layer(672, 672, device=device), random_weight(672, 672, "nvfp4", device)
    x = torch.randn(9, 672, dtype=torch.bfloat16, device=device)
    graph, y = captured(lambda: nk.linear(x, w)) if device == "cuda" else (None, None)
    for given, kept in ((None, INPUT_SCALE), (0.01, 0.01), (None, 0.01)):
        w.copy_(*other.tensors, input_scale=given)
        with pytest.raises(ValueError, match="input_scale"):
            w.copy_(*random_weight(672, 672, "nvfp4").tensors, input_scale=0.0)
        if graph:
            graph.replay()
        assert_rounded(y if graph else nk.linear(x, w), exact(other, x, input_scale=kept))
    with pytest.raises(ValueError, match="packed without an input_scale"):
        other.pack().copy_(*other.tensors, input_scale=1.0)


def test_a_checkpoint_without_its_input_scale_is_refused():
    module = nk.QuantLinear(layer(24, 32)[1])
    state = module.state_dict()
    del state["input_scale"]
    with pytest.raises(RuntimeError, match="missing: input_scale"):
        module.load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("input_scale", "error", "cause"),
    [
        (0.0, ValueError, "positive and finite, not 0"),
        (-1.0, ValueError, "positive and finite"),
        (1e-44, ValueError, "positive and finite"),
        (torch.tensor(torch.nan), ValueError, "not nan"),
        (1e39, ValueError, "not inf"),
        (torch.empty(0), ValueError, "input_scale is missing"),
        (torch.tensor([1.0, 2.0]), ValueError, "give the largest"),
        ("1", TypeError, "input_scale must be"),
    ],
)
def test_a_bad_input_scale_is_refused(input_scale, error, cause):
    with pytest.raises(error, match=cause):
        nk.pack_weight(*random_weight(24, 32, "nvfp4").tensors, input_scale=input_scale)


def test_what_has_no_kernel_is_refused_by_name():
    with pytest.raises(nk.UnsupportedError, match="fp8 activations"):
        nk.pack_weight(*random_weight(24, 32, "fp8").tensors, "fp8", input_scale=1.0)
    assert "fp8 activations" in nk.explain_linear(24, 32, "fp8", gpu="h100", input_scale=True).reason
    experts = stacked([random_weight(24, 32, "nvfp4") for _ in range(4)])
    for uncalibrated in (torch.tensor([1.0, 1, 1, 0]), torch.ones(3), [1.0, 1.0, 1.0, None]):
        with pytest.raises(ValueError, match="input_scale of expert 3"):
            nk.pack_weight(*experts, input_scale=uncalibrated)
    with pytest.raises(nk.UnsupportedError, match=r"nk\.moe"):
        nk.pack_weight(*experts, input_scale=torch.ones(4))


def test_torch_compile(device):
    _, w = layer(672, 672, device=device)
    module = nk.QuantLinear(w, torch.randn(672, device=device))
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (9, 40):
        x = torch.randn(m, 672, dtype=torch.bfloat16, device=device)
        assert torch.equal(compiled(x), module(x))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 300])
def test_a_chain_of_dependent_layers_after_preload(m):
    """Two buffers take turns, so a kernel that starts early would read or overwrite the wrong one."""
    dense = [torch.randn(4096, 4096, device="cuda") / 64 for _ in range(3)]
    weights = [nk.pack_weight(*nk.quantize(w), input_scale=INPUT_SCALE) for w in dense] * 8
    x = torch.randn(m, 4096, dtype=torch.bfloat16, device="cuda")
    buffers = poisoned(2, m, 4096, dtype=x.dtype, device="cuda")

    def chain(after_each=lambda: None):
        y = x
        for index, w in enumerate(weights):
            y = nk.linear(y, w, out=buffers[index % 2])
            after_each()
        return y.clone()

    nk.preload(weights[0])
    loads = nk.stats().compiles + nk.stats().disk_hits
    expected = chain(torch.cuda.synchronize)
    assert nk.stats().compiles + nk.stats().disk_hits == loads
    assert expected.isfinite().all() and expected.any() and torch.equal(chain(), expected)
    graph, y = captured(chain)
    for _ in range(10):
        graph.replay()
        assert torch.equal(y, expected)
