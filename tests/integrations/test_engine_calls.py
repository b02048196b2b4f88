"""The plugins' calls on tensors laid out as vLLM and SGLang have them: eager, compiled, and in CUDA graphs."""

import json
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints.algorithms import MODELOPT_ALGORITHMS as ALGORITHMS
from nvrtc_kernels.integrations.engines import attention, fp4, policy
from nvrtc_kernels.integrations.engines.engine import Engine
from nvrtc_kernels.integrations.engines.layers import Experts, Function, Linear
from nvrtc_kernels.jit.driver import current_target
from tests.support import processes
from tests.support.attention_oracle import FP8, Case
from tests.support.oracle import (
    assert_fp8_sums,
    assert_rounded,
    poisoned,
    random_experts,
    random_routes,
    random_weight,
    stacked,
)

ENGINE = Engine("Test", (), lambda: False)
RUNS = [("cpu", "eager"), ("cpu", "compiled")]
RUNS += [pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in ("eager", "compiled", "graph")]
each_run = pytest.mark.parametrize(("device", "mode"), RUNS)


def runner(function, mode, device):
    """Calls `function` on tensors that the test refills. As in the engines, a graph holds the compiled function."""
    if mode == "eager":
        return function
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    if mode == "compiled":
        return compiled
    compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled()
    return lambda: (graph.replay(), result)[1]


@contextmanager
def nothing_loads():
    before = nk.stats()
    yield
    assert (nk.stats().compiles, nk.stats().disk_hits) == (before.compiles, before.disk_hits)


def module_for(ours, device):
    layer = torch.nn.Module()
    for name, tensor in ours.tensors().items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.to(device), requires_grad=False))
    return layer


def fill_linear(ours, layer):
    """Random values, with another scale for each fused shard. Returns the oracle."""
    p, device = ours.problem, layer.weight.device
    exact = random_weight(p.n, p.k, p.format, device)
    layer.weight.copy_(exact.weight)
    if p.format == "nvfp4":
        layer.weight_scale.copy_(exact.weight_scale)
    factors, name = (
        (exact.global_scale, "weight_scale_2") if p.format == "nvfp4" else (exact.weight_scale, "weight_scale")
    )
    if p.format != "fp8_block" and not ours.weight.algorithm.per_row:
        factors = torch.stack([shard.fill_(shard[0].item())[0] for shard in factors.split(ours.weight.widths)])
    getattr(layer, name).copy_(factors.view_as(getattr(layer, name)))
    return exact


def fill_experts(ours, layer):
    p = ours.problem
    exact = random_experts(p.experts, p.hidden, p.width, p.up_format, p.activation, layer.w2_weight.device)
    for prefix, weights, halves in (("w13_", exact.ups, 1 + p.gated), ("w2_", exact.downs, 1)):
        for each in weights:
            factors = (each.weight_scale if each.global_scale is None else each.global_scale).view(halves, -1)
            factors.copy_(factors[:, :1].clone())
        for name, tensor in zip(("weight", "weight_scale", "weight_scale_2"), stacked(weights), strict=True):
            if tensor is not None:
                place = getattr(layer, prefix + name)
                place.copy_(tensor if tensor.dim() == 3 else tensor.view(p.experts, halves, -1)[..., 0].view_as(place))
    return exact


@each_run
@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"])
def test_a_fused_layer_keeps_each_scale_and_follows_a_reload(algorithm, device, mode, dtype):
    widths, k = ([256, 128, 128], 256) if algorithm == "FP8_PB_WO" else ([136, 24, 24], 208)
    ours = Linear("qkv_proj", ALGORITHMS[algorithm], widths, k, dtype, False)
    layer = module_for(ours, device)
    exact = fill_linear(ours, layer)
    ours.pack(layer)
    assert sum(each.nbytes for each in layer.parameters()) < 1.35 * (exact.weight.nbytes + exact.weight_scale.nbytes)
    bias = torch.randn(sum(widths), dtype=dtype, device=device)
    inputs = [poisoned(rows + 3, k, dtype=dtype, device=device) for rows in (1, 150)]  # a graph's rows are padded
    with nothing_loads():
        run = runner(lambda: [ours(layer, x, bias) for x in inputs], mode, device)
        for _ in range(2):
            for x in inputs:
                x[:-3].normal_()
            for x, y in zip(inputs, run(), strict=True):
                assert_rounded(y[:-3], exact.linear(x[:-3], bias))
            ours.unpack(layer)
            exact = fill_linear(ours, layer)
            ours.pack(layer)


@each_run
@pytest.mark.parametrize(("algorithm", "activation", "mapped"), [("NVFP4", "swiglu", True), ("FP8", "relu2", False)])
def test_a_rank_s_experts(algorithm, activation, mapped, device, mode, dtype):
    """vLLM gives the model's ids and a map. SGLang gives this rank's ids and a factor. Both pad with -1."""
    ours = Experts("experts", ALGORITHMS[algorithm], Function(activation), (4, 128, 48), dtype, False)
    layer, factor = module_for(ours, device), None if mapped else 2.5
    expert_map = torch.tensor([-1, 0, -1, 1, -1, 2, -1, 3], dtype=torch.int32, device=device) if mapped else None
    exact = fill_experts(ours, layer)
    ours.pack(layer, expert_map)
    x = poisoned(40, 128, dtype=dtype, device=device)
    ids, weights = torch.full((40, 2), -1, dtype=torch.int32, device=device), torch.ones(40, 2, device=device)
    with nothing_loads():
        run = runner(lambda: ours(x, ids, weights, factor), mode, device)
        for _ in range(2):
            x[:37].normal_()
            ids[:37], weights[:37] = random_routes(37, 2, 8 if mapped else 4, device, absent=0.2)
            local = torch.where((ids > 0) & (ids % 2 == 1), ids // 2, -1) if mapped else ids
            y = run()
            exact.check(y[:37], x[:37], local[:37].long(), weights[:37] * (factor or 1))
            assert not y[37:].any()
            ours.unpack(layer)
            exact = fill_experts(ours, layer)
            ours.pack(layer, expert_map)


@each_run
def test_fp8_activations_serve_large_batches_and_follow_a_reload(device, mode, dtype):
    """A graph's padded rows hold junk."""
    if device == "cuda" and not current_target().has.fp8_mma:
        pytest.skip("needs FP8 MMAs")
    dense = Linear("qkv_proj", ALGORITHMS["FP8"], [136, 24, 24], 208, dtype, False, "fp8")
    experts = Experts("experts", ALGORITHMS["FP8"], Function("swiglu"), (3, 208, 48), dtype, False, "fp8")
    layer, stacks = module_for(dense, device), module_for(experts, device)
    x, (ids, weights) = poisoned(153, 208, dtype=dtype, device=device), random_routes(153, 2, 3, device)
    ids[150:], run = -1, None
    for _ in range(2):
        exact, exact_experts = fill_linear(dense, layer), fill_experts(experts, stacks)
        dense.pack(layer)
        experts.pack(stacks)
        x[:150].normal_()
        with nothing_loads():
            run = run or runner(lambda: (dense(layer, x[:9]), dense(layer, x), experts(x, ids, weights)), mode, device)
            few, many, mixed = run()
        assert_rounded(few, exact.linear(x[:9]))
        assert_fp8_sums(many[:150], exact.linear_fp8(x[:150]))
        exact_experts.check_fp8(mixed[:150], x[:150], ids[:150], weights[:150])
        dense.unpack(layer)
        experts.unpack(stacks)


def test_a_partial_reload_keeps_the_other_tensors():
    ours = Linear("o_proj", ALGORITHMS["NVFP4"], [32], 64, torch.bfloat16, False)
    exact = fill_linear(ours, layer := module_for(ours, "cpu"))
    ours.pack(layer)
    ours.pack(layer)  # SGLang may process a layer that it did not reload
    ours.unpack(layer)
    layer.weight_scale_2 *= 2
    ours.pack(layer)
    x = torch.randn(9, 64, dtype=torch.bfloat16)
    assert_rounded(ours(layer, x), 2 * exact.linear(x))


@pytest.mark.parametrize(("algorithm", "name"), [("NVFP4", "weight_scale_2"), ("FP8", "weight_scale")])
def test_a_shard_without_its_scale_is_refused_by_name(algorithm, name):
    ours = Linear("layers.3.qkv_proj", ALGORITHMS[algorithm], [32, 16, 16], 64, torch.bfloat16, False)
    fill_linear(ours, layer := module_for(ours, "cpu"))
    getattr(layer, name)[1] = ours.tensors()[name][1]
    with pytest.raises(ValueError, match=f"layers.3.qkv_proj: {name} is NaN, or the checkpoint lacks it"):
        ours.pack(layer)


def test_a_loader_that_packs_before_it_loads_is_named_as_the_cause():
    """As SGLang's sharded loaders do."""
    ours = Linear("qkv_proj", ALGORITHMS["NVFP4"], [32, 16, 16], 64, torch.bfloat16, False)
    with pytest.raises(ValueError, match=r"qkv_proj: the engine asked to pack it before .* the load format"):
        ours.pack(module_for(ours, "cpu"))


HIDDEN_STATE = """
import torch, nvrtc_kernels as nk
for format in ("nvfp4", "fp8", "fp8_block", "mxfp4", "mxfp8", "int4", "int8"):
    w = nk.pack_weight(*nk.quantize(torch.randn(128, 128, device="cuda"), format)[:3], format, dtype=torch.float16)
    assert nk.dequantize(w).any() and nk.linear(torch.ones(1, 128, device="cuda").half(), w).any()
del w
print(torch.cuda.memory_allocated())
"""


@pytest.mark.gpu
def test_nothing_but_a_layer_s_own_tensors_is_kept_on_the_gpu():
    """SGLang discards all that was allocated while a model loaded, and then reloads the weights."""
    assert processes.run(HIDDEN_STATE) == "0"


def test_a_draft_s_head_runs_the_weight_that_it_is_given():
    target, draft = (Linear("lm_head", ALGORITHMS["NVFP4"], [64], 32, torch.bfloat16, False) for _ in range(2))
    exact = fill_linear(target, loaded := module_for(target, "cpu"))
    target.pack(loaded)
    head, x = module_for(draft, "cpu"), torch.randn(5, 32, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="lm_head: the checkpoint lacks weight_scale_2"):
        draft(head, x)
    head.weight = loaded.weight
    assert_rounded(draft(head, x), exact.linear(x))
    head.weight = torch.nn.Parameter(torch.randn(64, 32, dtype=torch.bfloat16), requires_grad=False)
    assert_rounded(draft(head, x), x.double() @ head.weight.double().T)


@pytest.mark.gpu
def test_what_is_loaded_is_the_stated_problem_and_keeps_a_row_s_bits(dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(record := tmp_path / "used.jsonl"))
    dense = Linear("down_proj", ALGORITHMS["NVFP4"], [176], 2064, dtype, True)
    experts = Experts("experts", ALGORITHMS["NVFP4"], Function("swiglu"), (3, 144, 48), dtype, True)
    fill_linear(dense, layer := module_for(dense, "cuda"))
    fill_experts(experts, stacks := module_for(experts, "cuda"))
    dense.pack(layer)
    experts.pack(stacks)
    x, routes = torch.randn(300, 2064, dtype=dtype, device="cuda"), random_routes(300, 2, 3, "cuda")
    with nothing_loads():
        assert torch.equal(dense(layer, x)[:1], dense(layer, x[:1]))
        assert torch.equal(experts(x[:, :144], *routes)[:1], experts(x[:1, :144], *(each[:1] for each in routes)))
    asked = [json.loads(line)["problem"] for line in record.read_text().splitlines()]
    assert asked == [asdict(dense.problem), asdict(experts.problem)]


def refused(*tensors, **given):
    raise AssertionError("the call went to the engine")


class Batch:
    """An engine's fixed buffers for three requests and a padding one, refilled from the oracle's cases."""

    def __init__(self, layout, prefill, dtype, device):
        self.is_vllm, self.fp8, self.latent = "vllm" in layout, "fp8" in layout, "latent" in layout
        self.page_size, self.new = 16 if self.is_vllm else 1, [70, 1, 33] if prefill else [1, 1, 1]
        self.heads, self.dims = ((4, 1), (64, 512)) if self.latent else ((4, 2), (64, 64))
        self.dtype, self.device, tokens = dtype, device, sum(self.new) + 2
        (heads, kv_heads), (d, dv), pages = self.heads, self.dims, 4 * 160 // self.page_size
        stored = FP8 if self.fp8 else dtype
        cache = partial(torch.empty, dtype=stored, device=device)
        if self.latent:
            v, k = cache(pages, self.page_size, 1, dv + d).split((dv, d), -1)
        elif not self.is_vllm:
            k, v = cache(2, pages, 1, kv_heads, d)
        elif "heads first" in layout:
            k, v = cache(pages, kv_heads, 16, d + dv).transpose(1, 2).split(d, -1)
        else:  # the layers' pages are interleaved
            k, v = cache(pages, 3, 16, kv_heads, d + dv)[:, 1].split(d, -1)
        self.q = cache(tokens, heads + 2 * kv_heads, d + dv * self.latent)[:, :heads]  # a slice of qkv_proj's output
        self.k, self.v, self.out = k, v, torch.empty(tokens, heads, dv, dtype=dtype, device=device)
        self.table = torch.zeros(6, pages // 4, dtype=torch.int32, device=device)[:4]
        self.lengths = torch.zeros(4, dtype=torch.int32, device=device)
        self.starts = torch.tensor([0, *self.new, 0], device=device).cumsum(0).int()
        self.scales = torch.tensor([0.5, 1.5, 0.75], device=device)
        self.window = (-1, -1) if self.latent else (40, 0)

    def refill(self, lengths):
        options = {"causal": True, "window_size": self.window, "softmax_scale": 0.11}
        sizes = self.heads, self.dims, "packed", self.dtype, self.device
        case = Case(self.new, lengths, *sizes, options, fp8=self.fp8, absorbed=self.latent)
        for each in (self.q, self.k, self.v, self.out):
            each.copy_(poisoned(*each.shape, dtype=self.dtype, device=self.device))
        if self.fp8:  # both engines round the queries too, and only vLLM scales them
            case.q = [q.to(FP8).to(self.dtype) for q in case.q]
            scales = [self.scales[0] if self.is_vllm else torch.ones_like(self.scales[0]), *self.scales[1:]]
            case.extra = {
                f"{x}_descale": scale.expand(3, self.heads[1]) for x, scale in zip("qkv", scales, strict=True)
            }
        self.q[:-2].copy_(torch.cat(case.q))
        self.table.copy_(torch.randperm(self.table.numel()).view_as(self.table))
        self.lengths[:3] = torch.tensor(lengths)
        for pages, kv in zip(self.table, case.kv, strict=False):
            keys = torch.arange(len(kv), device=self.device)
            for cache, values in zip((self.k, self.v), kv.split(self.dims, -1), strict=True):
                cache.view(torch.uint8)[pages[keys // self.page_size], keys % self.page_size] = values.view(torch.uint8)
        return case

    def call(self):
        d, descales = self.dims[0], [scale.expand(4, self.heads[1]) for scale in self.scales]
        given = {"cu_seqlens_q": self.starts, "max_seqlen_q": max(self.new), "softmax_scale": 0.11, "causal": True}
        given |= {"out": self.out, "k_descale": descales[1], "v_descale": descales[2], "softcap": 0.0}
        given |= {"q": self.q[..., :d], "scheduler_metadata": self.lengths, "window_size": list(self.window)}
        qv = self.q[..., d:] if self.latent else None
        if self.is_vllm:
            given |= {"k": self.k, "v": self.v, "seqused_k": self.lengths, "block_table": self.table, "q_v": qv}
            given |= {"max_seqlen_k": 160, "q_descale": descales[0], "fa_version": 3, "num_splits": 32, "s_aux": None}
            given |= {"alibi_slopes": None, "dynamic_causal": None, "mask_mod": None, "cp_world_size": 1, "cp_rank": 0}
            return attention.attend(ENGINE, attention.vllm_varlen, refused, **given)
        given |= {"k_cache": self.k, "v_cache": self.v, "cache_seqlens": self.lengths, "page_table": self.table}
        given |= {"qv": qv, "cu_seqlens_k_new": self.starts, "num_splits": 0, "ver": 3}
        return attention.attend(ENGINE, attention.sglang_kvcache, refused, **given)


@each_run
@pytest.mark.parametrize(
    "layout", ["vllm", "vllm, heads first", "vllm, fp8", "vllm, latent", "sglang", "sglang, fp8", "sglang, latent"]
)
def test_paged_attention_in_decode_and_prefill(layout, device, mode, dtype, monkeypatch):
    batches = [Batch(layout, prefill, dtype, device) for prefill in (False, True)]
    first = batches[0]
    monkeypatch.setattr(policy, "capability", lambda: 75 if dtype == torch.float16 else 80)  # which takes every call
    options = {"page_size": first.page_size, "fp8": first.fp8, "absorbed": first.latent}
    assert attention.load(ENGINE, (*first.heads, *first.dims), dtype, **options)
    with nothing_loads():
        run = runner(lambda: [batch.call() for batch in batches], mode, device)
        for lengths in ([70, 160, 49], [131, 1, 33]):
            cases = [batch.refill(lengths) for batch in batches]
            run()
            for case, batch in zip(cases, batches, strict=True):
                case.check(batch.out[:-2])
                assert batch.out[-2:].isnan().all()


@each_run
@pytest.mark.parametrize("ours", [attention.vllm_varlen, attention.sglang_varlen], ids=["vllm", "sglang"])
def test_latent_prefill_over_a_chunk_of_keys(ours, device, mode, dtype):
    case = Case([40, 9], [0, 75], (2, 2), (192, 128), "packed", dtype, device, {"softmax_scale": 0.07})
    _, tensors, given = case.arguments()
    assert attention.load(ENGINE, (2, 2, 192, 128), dtype)
    with nothing_loads():
        call = partial(attention.attend, ENGINE, ours, refused, *tensors, **given, return_softmax_lse=True)
        case.check(*runner(lambda: call(), mode, device)())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"alibi_slopes": torch.ones(4)}, "it sets alibi_slopes"),
        ({"cp_world_size": 2}, "cp_world_size"),
        ({"next_year_s_option": True}, "it sets next_year_s_option"),
        ({"out": torch.zeros(5, 4, 64)}, "out must have dtype"),
        (dict.fromkeys("qkv", torch.zeros(5, 4, 512, dtype=torch.bfloat16)), "wider than 256"),
        (dict.fromkeys("qkv", torch.zeros(5, 4, 64).to(FP8)), "FP8 prefill"),
    ],
    ids=["alibi", "context parallel", "unknown", "fp32 output", "wide heads", "unpaged fp8"],
)
def test_a_refused_call_reaches_the_engine_unchanged_with_one_line(change, reason, caplog):
    caplog.set_level("INFO")
    _, tensors, given = Case([5], [5]).arguments()
    given |= dict(zip("qkv", tensors, strict=True)) | {"num_splits": 0} | change
    engine = Engine("Test", (), lambda: True)
    for _ in range(2):
        passed = attention.attend(engine, attention.vllm_varlen, dict, **given)
        assert passed.keys() == given.keys() and all(passed[name] is given[name] for name in given)
    (line,) = caplog.messages
    assert "stays with Test" in line and reason in line


def test_determinism_stops_splits_and_the_engine_s_version_is_dropped(monkeypatch):
    monkeypatch.setattr(attention, "flash_attn_with_kvcache", lambda *_, **options: options)
    q = torch.zeros(1, 1, 1, 8)
    for is_deterministic in (False, True):
        engine = Engine("Test", (), partial(bool, is_deterministic))
        options = attention.attend(engine, attention.sglang_kvcache, refused, q, q, q, num_splits=0, ver=3)
        assert options["num_splits"] == is_deterministic and "ver" not in options


def fp4_operand(rows, k, device):
    """The oracle, and its scales in the 128 x 4 layout."""
    exact = random_weight(rows, k, "nvfp4", device)
    exact.global_scale = None
    padded = torch.nn.functional.pad(exact.weight_scale.view(torch.uint8), (0, 0, 0, -rows % 128))
    return exact, padded.view(-1, 4, 32, k // 64, 4).transpose(1, 3).reshape(padded.shape)


@torch.library.custom_op("engine_test::mm_fp4", mutates_args=())
def engine_mm_fp4(
    a: torch.Tensor, b: torch.Tensor, a_scales: torch.Tensor, b_scales: torch.Tensor, alpha: torch.Tensor, backend: str
) -> torch.Tensor:
    """Opaque, as the engines' own are. Where the call stays with the engine, the result is zeros."""
    zeros = lambda *_, **__: alpha.new_zeros(len(a), b.shape[1], dtype=torch.float16)  # noqa: E731
    options = {"backend": backend, "block_size": 16, "use_8x4_sf_layout": False, "use_nvfp4": True}
    return fp4.product(zeros, a, b, a_scales, b_scales, alpha, torch.float16, **options)


engine_mm_fp4.register_fake(lambda a, b, *_: a.new_empty(len(a), b.shape[1], dtype=torch.float16))


@each_run
def test_only_small_products_of_loaded_shapes_are_taken(device, mode):
    fp4.load(160, 256, torch.float16, torch.device(device))
    alpha = torch.tensor([2.0**-17], device=device)
    calls = [(1, 160, "cutlass"), (16, 160, "b12x"), (17, 160, "cutlass"), (8, 160, "trtllm"), (8, 192, "cutlass")]
    operands = [(*fp4_operand(m, 256, device), *fp4_operand(n, 256, device), backend) for m, n, backend in calls]
    arguments = [(a.weight, b.weight.T, sa, sb.T, alpha, backend) for a, sa, b, sb, backend in operands]
    with nothing_loads():
        results = runner(lambda: [engine_mm_fp4(*each) for each in arguments], mode, device)()
    for y, (a, _, b, *_) in zip(results[:2], operands, strict=False):
        assert_rounded(y, alpha * b.linear(a.exact()))
    assert not any(y.any() for y in results[2:])
