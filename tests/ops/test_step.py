"""The activation and rotary kernels, against plain fp64 arithmetic on complex numbers."""

import contextlib
import math

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.rowwise import activation, plan, rotary
from nvrtc_kernels.ops.rowwise.rotary import FP8, Cache, Rotary
from tests.command.test_command import command
from tests.ops.mm_fp4.test_plans import built_well
from tests.support.fp4_oracle import captured
from tests.support.host_harness import host_gpu
from tests.support.pairwise import EVERY_PAIR

# The head dim and the rotary dim; whether pairs are interleaved; the dtypes of the norms, the table and the cache.
FORMS = {
    "llama": (128, 128, False, None, "own", "own"),
    "qwen3, fp8": (128, 128, False, "own", "own", FP8),
    "partial": (80, 32, False, torch.float32, torch.float32, None),
    "interleaved": (256, 64, True, "own", torch.float32, "own"),
    "narrow": (16, 16, True, None, "own", None),
}


def assert_rounded_once(found, exact, size):
    """`size` bounds the terms that were added in fp32."""
    bound = torch.finfo(found.dtype).eps / 2 * (exact.abs() + torch.finfo(found.dtype).tiny) + 1e-5 * size
    assert ((found.double() - exact).abs() <= bound).all()


def check_activation(name, rows, width, dtype, device):
    x = (4 * torch.randn(rows, 2 * width + 8, device=device)).to(dtype)[:, 8:]
    gate, up = x[:, :width].double(), x[:, width:].double()
    inner = gate if name == "swiglu" else 2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
    assert_rounded_once(activation.gated_activation(x, name), gate * up / (1 + (-inner).exp()), (gate * up).abs())
    assert torch.equal(
        activation.joined(x[:, :width], x[:, width:].clone(), name), activation.gated_activation(x, name)
    )


def check_rotary(form, tokens, dtype, device):
    dim, turning, interleaved, *dtypes = FORMS[form]
    norms, table, stored = (dtype if each == "own" else each for each in dtypes)
    q, k, v = torch.randn(tokens, 9 * dim, device=device).to(dtype).split([5 * dim, 2 * dim, 2 * dim], 1)
    table, positions = torch.randn(50, turning, device=device).to(table), torch.randint(50, (tokens,), device=device)
    weights = torch.randn(2, dim, device=device).to(norms) if norms else (None, None)

    def expected(x, weight):
        x = x.double().view(tokens, -1, dim)
        if weight is not None:
            x = x / (x.pow(2).sum(-1, keepdim=True) / dim + 0.01).sqrt() * (weight.double() + 1)
        pairs = x[..., :turning].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(-1 if interleaved else -2)
        turned = torch.complex(*pairs) * torch.complex(*table[positions].double().chunk(2, 1))[:, None]
        halves = torch.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(2)
        return torch.cat([halves, x[..., turning:]], -1)

    cache = None
    if stored:
        pages = torch.full((tokens, 2, 3, 2 * dim), torch.nan, device=device).to(stored).transpose(1, 2)
        slots = torch.randperm(3 * tokens, device=device)[: max(tokens - 1, 1)]
        slots[1::4], slots[2::8] = -1, 3 * tokens
        scales = torch.tensor([0.5, 0.004], device=device)
        cache = Cache(pages[..., :dim], pages[..., dim:], slots, *scales)
    new_q, new_k = rotary.rotate(q, k, v, positions, Rotary(dim, table, interleaved, *weights, 0.01, 1.0), cache)
    assert_rounded_once(new_q, expected(q, weights[0]).flatten(1), 1)
    if not cache:
        return assert_rounded_once(new_k, expected(k, weights[1]).flatten(1), 1)
    (kept,) = ((slots >= 0) & (slots < 3 * tokens)).nonzero(as_tuple=True)
    for own, exact, scale in zip(
        cache, (expected(k, weights[1]), v.double().view(tokens, 2, dim)), scales, strict=False
    ):
        rows = own.float().flatten(0, 1)
        exact = (exact / scale).clamp(-448, 448) if stored == FP8 else exact
        assert_rounded_once(rows[slots[kept]].to(stored), exact[kept], 1)
        assert (~rows.isnan()).sum() == len(kept) * 2 * dim
    assert len(new_k) == 0


@contextlib.contextmanager
def on_host(arch, folder):
    with host_gpu(arch, folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(activation, "_reference", activation.launch_activation)
        patch.setattr(rotary, "_reference", rotary.launch_rotary)
        try:
            yield
        finally:
            activation.activation_kernel.cache_clear(), rotary.rotary_kernel.cache_clear()


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_activation(name, device, each_dtype):
    for rows, width in ((1, 14336), (33, 8), (300, 1000), (0, 64)):
        check_activation(name, rows, width, each_dtype, device)


@pytest.mark.parametrize("form", FORMS)
def test_rotary(form, device, each_dtype):
    for tokens in (1, 7, 300):
        check_rotary(form, tokens, each_dtype, device)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90a", torch.bfloat16), ("sm_75", torch.float16)])
def test_the_kernels_on_the_cpu(arch, dtype, tmp_path):
    with on_host(arch, tmp_path):
        for name in ("swiglu", "geglu"):
            check_activation(name, 9, 264, dtype, "cpu")
        for form in list(FORMS)[:: 1 if arch == "sm_90a" else 4]:
            check_rotary(form, 7, dtype, "cpu")
        check_unknown_positions(dtype, "cpu")
        check_tables_of_transformers(dtype, "cpu")


def check_unknown_positions(dtype, device):
    x, positions = torch.ones(3, 16, dtype=dtype, device=device), torch.tensor([-1, 2, 2**40], device=device)
    for found in rotary.rotate(x, x, x, positions, Rotary(16, x)):
        assert found.isnan().all(1).tolist() == [True, False, True]


def check_tables_of_transformers(dtype, device):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    q, k, cos, sin = torch.randn(5, 6 * 64, device=device).to(dtype).split([192, 64, 64, 64], 1)
    heads = (x.double().view(5, -1, 1, 64) for x in (q, k))
    expected = apply_rotary_pos_emb(*heads, cos.double()[:, None], sin.double()[:, None])
    for found, exact in zip(rotary.rotate(q, k, k, None, Rotary(64, cos, sines=sin)), expected, strict=True):
        assert_rounded_once(found, exact.flatten(1), 1)


def test_tables_as_transformers_has_them(device, each_dtype):
    check_tables_of_transformers(each_dtype, device)


def test_a_position_that_the_table_lacks_gives_nan(device, dtype):
    check_unknown_positions(dtype, device)


def test_torch_compile_gives_the_activations_bits(device, dtype):
    compiled = torch.compile(activation.gated_activation, fullgraph=True, backend="aot_eager")
    for rows in (2, 7):
        x = torch.randn(rows, 3, 64, dtype=dtype, device=device)
        assert torch.equal(compiled(x, "geglu"), activation.gated_activation(x, "geglu"))


def test_bad_arguments_are_named():
    x, pages = torch.ones(2, 32).half(), torch.ones(2, 4, 2, 16).half()
    good = {"q": x, "k": x, "v": x, "positions": torch.arange(2), "rotary": Rotary(16, x[:, :16])}
    for change, error, message in [
        ({"rotary": Rotary(24, x)}, ValueError, "a multiple of 16"),
        ({"rotary": Rotary(16, x)}, ValueError, "the rotary table must have shape"),
        ({"rotary": Rotary(16, x[:, :16], q_weight=x[0, :16])}, TypeError, "k's norm weight must be a tensor"),
        ({"v": x[:, :16]}, ValueError, "v must have shape"),
        ({"positions": torch.arange(2).int()}, TypeError, "positions must have dtype"),
        ({"into": Cache(pages, pages, torch.arange(3))}, ValueError, "the slot mapping must have shape"),
        ({"into": Cache(pages, pages[:1], torch.arange(2))}, ValueError, "the cache of v must have shape"),
        ({"into": Cache(*[pages.to(FP8)] * 2, torch.arange(2))}, TypeError, "the scale of k must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            rotary.rotate(**good | change)
    for tensor, name, message in ((x[:, :24], "swiglu", "a multiple of 16"), (x, "relu", "swiglu or geglu")):
        with pytest.raises(ValueError, match=message):
            activation.gated_activation(tensor, name)


@pytest.mark.parametrize(("gpu", "head_dim"), [("t4", 256), ("h100", 128), ("rtx5090", 96)])
def test_they_build_without_spills(gpu, head_dim):
    built_well(*plan.activation_programs(plan.ActivationProblem("fp16"), gpu_target(gpu)))
    built_well(*plan.rotary_programs(plan.RotaryProblem(head_dim, "fp16"), gpu_target(gpu)))


def test_prewarm_builds_them_for_a_model(empty_cache):
    nk.prewarm("llama-3.1-8b", gpu="h100", ops=["gated_activation", "rotary"])
    assert sorted(path.parent.name for path in empty_cache.rglob("*.cubin")) == ["gated_activation", "rotary"]


@pytest.mark.gpu
def test_bench_checks_and_times_a_whole_layer():
    (cell,) = command("bench", "--op", "step", "--rows", "3", "--dtype", "fp16", "--json")["cells"]
    assert set(cell["us"]) == {"ours", "floor"} and 0 < cell["errors"]["ours"] < 5e-3


@pytest.mark.gpu
def test_replays_of_two_layers_on_two_streams_give_the_same_bits(dtype):
    """Each stream keeps the GPU busy for the other. A graph compares its own result, so the host only replays."""
    from nvrtc_kernels.tools.bench.step import Layer, Sizes

    layers = [Layer(Sizes(1024, 2048, 8, 2, 64), "nvfp4", dtype) for _ in range(2)]
    calls = [layer.calls(rows, copies=1)[0][0] for layer, rows in zip(layers, (1, 13), strict=True)]
    expected, same = [call() for call in calls], torch.zeros(2, dtype=torch.int32, device="cuda")
    graphs = [captured(lambda i=i: same[i].add_((calls[i]() == expected[i]).all()))[0] for i in range(2)]
    torch.cuda.synchronize()
    streams, replays = (torch.cuda.Stream(), torch.cuda.Stream()), 100_000 if EVERY_PAIR else 1000
    for _ in range(replays):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert same.tolist() == [replays] * 2
