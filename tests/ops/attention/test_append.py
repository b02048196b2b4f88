"""Appended keys, rotary, and a sequence's place in the cache: the results, and all that is left in the cache."""

import random

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.attention import op
from nvrtc_kernels.ops.attention.plan import append_program
from nvrtc_kernels.ops.attention.problem import AttentionProblem
from tests.ops.attention.test_on_host import on_host
from tests.ops.mm_fp4.test_plans import built_well
from tests.support.append_oracle import Append
from tests.support.attention_oracle import FP8
from tests.support.fp4_oracle import captured

MASKS = [{"causal": True}, {}, {"window_size": (21, 3)}, {"attention_chunk": 24}]


def sampled(seed, longest=300, **fixed):
    """Like the cases of FlashAttention-3's own test of its cache."""
    draw, batch = random.Random(seed), 3
    ragged = draw.random() < 0.4

    def counts(*options):
        return [draw.choice(options) for _ in range(batch)] if ragged else [draw.choice(options[1:])] * batch

    def perhaps(chance, value):
        return value if draw.random() < chance else None

    cached = [draw.choice([0, 1, draw.randrange(longest), draw.randrange(longest)]) for _ in range(batch)]
    added, queries = perhaps(0.8, counts(0, 1, 3, longest // 4)), counts(0, 1, 1, 5, longest // 4)
    return Append(
        [max(queries[0], 1), *queries[1:]],
        cached,
        added,
        **{
            "page_size": draw.choice([0, 0, 1, 16, 64]),
            "rotary_dim": draw.choice([0, 16, 32, 64]) if added else 0,
            "interleaved": draw.random() < 0.5,
            "tables": perhaps(0.3, torch.float32),
            "positions": perhaps(0.3, [each // 2 for each in cached]),
            "shuffled": draw.random() < 0.5,
            "paddings": perhaps(0.4, [draw.randint(0, each) for each in cached]),
            "ragged": ragged,
            "fp8": draw.random() < 0.3,
            "heads_first": draw.random() < 0.3,
            "options": draw.choice(MASKS) | {"num_splits": draw.randrange(2)},
        }
        | fixed,
    )


@pytest.mark.parametrize("group", range(4))
def test_sampled_calls_match_fp64(group, device, dtype):
    fixed = [{"page_size": 0}, {"page_size": 16, "dtype": torch.float16}, {"page_size": 1}, {"dims": (128, 64)}][group]
    for seed in range(15 * group, 15 * group + 15):
        sampled(seed, **{"device": device, "dtype": dtype} | fixed).verify()


@pytest.mark.parametrize(("arch", "fp8", "dtype"), [("sm_75", True, torch.float16), ("sm_90a", False, torch.bfloat16)])
def test_the_kernel_on_the_cpu(arch, fp8, dtype, tmp_path, monkeypatch):
    """The reference attends, since other tests run those kernels."""
    reference = op.run_on_any_device
    with on_host(arch, tmp_path), monkeypatch.context() as patch:
        patch.setattr(op, "run_on_any_device", reference)
        for seed in range(14):
            sampled(seed, 40, fp8=fp8, dtype=dtype, dims=(80, 48)).verify()
        check_wild_indices("cpu", dtype, fp8, (80, 48))


def check_wild_indices(device, dtype, fp8, dims=(64, 64)):
    for page_size in (0, 16):
        features = {"rotary_dim": 32, "shuffled": True, "fp8": fp8, "dtype": dtype, "device": device}
        call = Append([3] * 5, [12] * 5, [3] * 5, dims=dims, page_size=page_size, **features)
        buffer, tensors, given = call.arguments()
        capacity = call.table.shape[1] * buffer.shape[1]
        given["cache_seqlens"][:2] = torch.tensor([capacity - 1, 2**31 - 1])
        given["cache_batch_idx"][2:4] = torch.tensor([-1, 10])
        given["rotary_seqlens"] = torch.tensor([0, 0, 0, 0, -1], dtype=torch.int32, device=device)
        out = nk.flash_attn_with_kvcache(*tensors, **given)
        changed = (buffer.cpu().contiguous().view(torch.uint8) != call.before.view(torch.uint8)).any(-1).any(-1)
        allowed = torch.zeros_like(changed)
        allowed[call.places(0, capacity - 1, capacity)] = allowed[call.places(4, 12, 15)] = True
        assert torch.equal(changed, allowed) and not out[2:4].any() and out[4].isnan().all()


@pytest.mark.parametrize("fp8", [False, True])
def test_wild_lengths_slots_and_positions_write_nothing_outside(fp8, device, dtype):
    check_wild_indices(device, dtype, fp8)


def test_a_page_outside_the_cache_is_not_written(device, dtype):
    """Its key lies in the padding, so that attention does not read it either."""
    call = Append([1, 1], [16, 16], [1, 1], page_size=16, dtype=dtype, device=device)
    buffer, tensors, given = call.arguments()
    given["page_table"][:, 1] = torch.tensor([-1, call.table.numel()])
    nk.flash_attn_with_kvcache(*tensors, **given, cache_leftpad=given["cache_seqlens"] + 1)
    assert torch.equal(buffer.cpu().view(torch.uint8), call.before.view(torch.uint8))


def test_caches_with_odd_strides_and_fp8_tokens(device, dtype):
    q, new = torch.randn(2, 1, 4, 64, dtype=dtype, device=device), torch.randn(2, 2, 1, 2, 64, device=device).to(FP8)
    plain = torch.randn(2, 3, 9, 2, 64, device=device).to(FP8)
    odd = (
        torch.zeros(2, 3, 9 * 2 * 65 + 1, device=device).to(FP8)[..., 1:].unflatten(2, (9, 2, 65))[..., 1:].copy_(plain)
    )
    slots, descale = torch.tensor([2, 0], dtype=torch.int32, device=device), torch.full((), 0.5, device=device)
    given = {"cache_seqlens": 5, "cache_batch_idx": slots, "k_descale": descale, "v_descale": descale}
    outs = [nk.flash_attn_with_kvcache(q, *caches, *new, **given) for caches in (plain, odd)]
    assert torch.equal(*outs) and torch.equal(plain.float(), odd.float())
    assert torch.equal(plain.float()[:, slots, 5:6], new.float())


def test_large_values_saturate_in_an_fp8_cache(device, dtype):
    values = (
        torch.tensor([1e4, -500, 464, 2**-10, 3 * 2**-10, -17, 19, 0]).repeat(8).to(device, dtype).view(1, 1, 1, 64)
    )
    caches = torch.zeros(2, 1, 4, 1, 64, device=device).to(FP8)
    nk.flash_attn_with_kvcache(torch.zeros_like(values), *caches, values, values, cache_seqlens=2)
    assert caches.float()[:, 0, 2, 0, :8].tolist() == [[448, -448, 448, 0, 2**-8, -16, 20, 0]] * 2


def test_torch_compile_gives_the_same_bits_and_the_same_cache(device, dtype):
    call = Append([2, 2], [30, 7], [2, 2], page_size=16, rotary_dim=32, dtype=dtype, device=device, options=MASKS[0])
    compiled, found = torch.compile(nk.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager"), []
    for function in (nk.flash_attn_with_kvcache, compiled):
        _, (q, *caches), given = call.arguments()
        caches = [cache.clone() for cache in caches]
        found.append([*function(q, *caches, **given, return_softmax_lse=True), *caches])
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_graph_decodes_token_after_token(dtype):
    steps = 20
    call = Append(
        [steps] * 3, [500, 0, 61], [steps] * 3, (8, 2), (128, 128), 16, 128, False, dtype=dtype, device="cuda"
    )
    call.options["causal"] = True
    buffer, (q, *caches), given = call.arguments()
    whole = {"q": q, "k": given.pop("k"), "v": given.pop("v")}
    now = {name: tokens[:, :1].clone() for name, tokens in whole.items()}
    graph, out = captured(lambda: nk.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **now, **given))
    outs = []
    for step in range(steps):
        for name, tokens in whole.items():
            now[name].copy_(tokens[:, step, None])
        graph.replay()
        outs.append(out.clone())
        given["cache_seqlens"] += 1
    call.check(buffer, torch.cat(outs, 1))


def test_a_bad_call_is_named_and_leaves_the_cache_alone(device, dtype):
    call = Append([2, 2], [5, 7], [2, 2], rotary_dim=32, shuffled=True, dtype=dtype, device=device)
    buffer, tensors, good = call.arguments()
    k, cos, slots = good["k"], good["rotary_cos"], good["cache_batch_idx"]
    for change, error, message in [
        ({"v": None}, ValueError, "both k and v"),
        ({"k": None, "v": None}, ValueError, "need new keys"),
        ({"rotary_sin": None}, ValueError, "both rotary_cos and rotary_sin"),
        ({"k": [1]}, TypeError, "k must be a tensor"),
        ({"k": k[0]}, ValueError, r"the new k must have shape \[batch, new tokens"),
        ({"v": k[:, :1]}, ValueError, "the new v must have shape"),
        ({"k": k.float()}, TypeError, "the new k must have dtype"),
        ({"cache_seqlens": None}, ValueError, "needs cache_seqlens"),
        ({"cache_seqlens": 10}, ValueError, "with 2 new tokens, but the cache holds 11"),
        ({"cache_seqlens": -1}, TypeError, "from 0 up"),
        ({"rotary_cos": cos[:, :4]}, ValueError, "a multiple of 16 up to the head dim of 64"),
        ({"rotary_sin": cos[1:]}, ValueError, "rotary_sin must have shape"),
        ({"rotary_seqlens": slots[:1]}, ValueError, "rotary_seqlens must have shape"),
        ({"cache_batch_idx": slots.long()}, TypeError, "cache_batch_idx must have dtype"),
        ({"cache_batch_idx": None}, ValueError, "k has a batch of 4"),
        ({"cache_leftpad": slots[:1]}, ValueError, "cache_leftpad must have shape"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"out": k}, ValueError, "out must have shape"),
    ]:
        with pytest.raises(error, match=message):
            nk.flash_attn_with_kvcache(*tensors, **good | change)
    assert torch.equal(buffer.cpu().view(torch.uint8), call.before.view(torch.uint8))


def test_a_backward_pass_through_new_keys_is_refused():
    _, tensors, given = Append([1], [3], [1]).arguments()
    out = nk.flash_attn_with_kvcache(*tensors, **given | {"k": given["k"].clone().requires_grad_()})
    with pytest.raises(nk.UnsupportedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("gpu", ["t4", "a100", "h100", "b200", "rtx5090"])
def test_it_builds_without_spills(gpu):
    built_well(append_program(AttentionProblem(8, 2, 192, 128, "fp16", gpu != "a100"), gpu_target(gpu)))
