"""nk.route, against a token-by-token oracle in Python's own floats."""

import math
from itertools import pairwise

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.router import op, plan
from nvrtc_kernels.ops.router.runner import Runner
from nvrtc_kernels.ops.router.selection import Selection
from tests.command.test_command import command
from tests.ops.mm_fp4.test_plans import built_well
from tests.support.fp4_oracle import captured
from tests.support.host_harness import host_gpu

# The experts and the hidden size; the dtypes of the two biases; the selection.
ROUTERS = {
    "qwen3": (128, 2048, None, None, Selection(8)),
    "deepseek-v3": (256, 7168, None, torch.float32, Selection(8, "sigmoid", 8, 4, True, 2.5)),
    "deepseek-v2": (160, 520, None, None, Selection(6, "softmax", 8, 3, False, 16.0)),
    "gpt-oss": (32, 2880, "own", None, Selection(4)),
    "odd": (45, 2056, torch.float32, "own", Selection(5, "softmax", 9, 2)),
    "all": (3, 8, None, None, Selection(3, "sigmoid", renormalize=False)),
}


def choose(logits, selection_bias, how):
    """The ids, their weights, and the smallest lead that decided anything."""
    powers = [math.exp(each - max(logits)) for each in logits]
    scores = [each / sum(powers) for each in powers]
    scores = scores if how.scoring == "softmax" else [1 / (1 + math.exp(-each)) for each in logits]
    merits = [score + extra for score, extra in zip(scores, selection_bias or [0] * len(scores), strict=True)]
    size, leads = len(logits) // how.groups, [1]

    def best(values, count):
        ranked = sorted(values, key=lambda key: (-values[key], key))[: count + 1]
        leads.extend((values[a] - values[b]) / abs(values[a]) for a, b in pairwise(ranked))
        return ranked[:count]

    tops = {
        g: sum(sorted(merits[g * size : (g + 1) * size])[-2 if selection_bias else -1 :]) for g in range(how.groups)
    }
    kept = best(tops, how.top_groups)
    ids = best({e: merit for e, merit in enumerate(merits) if e // size in kept}, how.top_k)
    total = sum(scores[e] for e in ids) if how.renormalize else 1
    return ids, [how.scale * scores[e] / total for e in ids], min(leads)


def tensors_of(name, tokens, dtype, device):
    experts, hidden, *kinds, _ = ROUTERS[name]
    x = torch.randn(tokens, hidden + 8, device=device).to(dtype)[:, 8:]
    weight = (torch.randn(experts, hidden, device=device) * hidden**-0.5).to(dtype)
    biases = (
        kind and (torch.randn(experts, device=device) / 20).to(dtype if kind == "own" else kind) for kind in kinds
    )
    return x, weight, *biases


def routed(x, weight, bias, selection_bias, how):
    return nk.route(x, weight, bias=bias, selection_bias=selection_bias, **how._asdict())


def check(ids, weights, x, weight, bias, selection_bias, how):
    logits = x.double() @ weight.double().T + (0 if bias is None else bias)
    assert ids.dtype == torch.int32 and weights.dtype == torch.float32 and len(ids) == len(x)
    clear = 0
    for row, own_ids, own_weights in zip(logits.tolist(), ids.tolist(), weights.tolist(), strict=True):
        expected_ids, expected, lead = choose(row, None if selection_bias is None else selection_bias.tolist(), how)
        if lead > 1e-5:  # otherwise fp32 may decide either way
            assert own_ids == expected_ids and own_weights == pytest.approx(expected, rel=3e-5)
            clear += 1
    assert clear >= 0.8 * len(x)


@pytest.mark.parametrize("name", ROUTERS)
def test_it_matches_the_oracle_and_a_tokens_bits_do_not_depend_on_its_batch(name, device, dtype):
    x, *rest = *tensors_of(name, 1500, dtype, device), ROUTERS[name][-1]
    ids, weights = routed(x, *rest)
    check(ids[-70:], weights[-70:], x[-70:], *rest)
    for count in (0, 1, 19):
        few_ids, few_weights = routed(x[len(x) - count :], *rest)
        assert torch.equal(few_ids, ids[len(x) - count :]) and torch.equal(few_weights, weights[len(x) - count :])


@pytest.mark.parametrize(("arch", "name", "tokens"), [("sm_90a", "odd", 37), ("sm_75", "deepseek-v2", 3)])
def test_kernels_on_the_cpu(arch, name, tokens, tmp_path):
    experts, hidden, *_, how = ROUTERS[name]
    x, weight, bias, selection_bias = tensors_of(name, tokens, torch.float16, "cpu")
    with host_gpu(arch, tmp_path, sms=2 if tokens > 16 else 20):
        runner = Runner(plan.RouterProblem(experts, hidden, "fp16"), 0)
        found = runner.top_k(runner.logits(x, weight, bias), how, selection_bias, None)
    check(*found, x, weight, bias, selection_bias, how)


def test_ties_go_to_the_lower_number_nan_shows_and_padding_gets_no_expert(device, dtype):
    logits = torch.zeros(4, 40, dtype=dtype, device=device)
    logits[0, 37], logits[1, :38], logits[2, 21] = 1, -torch.inf, torch.nan
    padding = torch.tensor([False, False, False, True], device=device)
    ids, weights = op.top_k_of(op.problem_of(40, 8, dtype), logits, Selection(3), None, padding)
    assert ids.tolist() == [[37, 0, 1], [38, 39, 0], [21, 0, 1], [-1] * 3]
    assert weights[1].tolist() == [0.5, 0.5, 0] and weights[2].isnan().all() and not weights[3].any()


def test_compiled_it_gives_the_same_bits(device, dtype):
    x, *rest = *tensors_of("odd", 12, dtype, device), ROUTERS["odd"][-1]
    compiled = torch.compile(routed, fullgraph=True, backend="aot_eager")
    for each in (x.view(3, 4, -1), x[:5]):
        assert all(map(torch.equal, compiled(each, *rest), routed(each, *rest)))


@pytest.mark.gpu
def test_a_graph_replays_with_new_tokens(dtype):
    x, *rest = *tensors_of("qwen3", 9, dtype, "cuda"), ROUTERS["qwen3"][-1]
    graph, found = captured(lambda: routed(x, *rest))
    x.normal_()
    graph.replay()
    check(*found, x, *rest)


@pytest.mark.gpu
def test_bench_checks_and_times_it():
    (cell,) = command("bench", "--op", "router", "--case", "deepseek-v3", "--rows", "3", "--dtype", "fp16", "--json")[
        "cells"
    ]
    assert set(cell["us"]) == {"ours", "torch's matmul"}


def test_bad_arguments_name_the_cause():
    x, weight, *_ = tensors_of("odd", 2, torch.bfloat16, "cpu")
    for change, error, message in [
        ({"x": x.float()}, TypeError, "x must have dtype"),
        ({"weight": weight.float()}, TypeError, "weight must have dtype"),
        ({"weight": weight[:, :64]}, ValueError, r"weight must have shape \[45, 2056\]"),
        ({"weight": weight[0]}, ValueError, r"weight \[E, H\]"),
        ({"x": x[:, :12], "weight": weight[:, :12]}, ValueError, "a multiple of 8"),
        ({"weight": weight.repeat(23, 1)}, ValueError, "from 1 to 1024 experts"),
        ({"top_k": 33}, ValueError, "top_k must be from 1 to 32"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": 6, "groups": 9, "top_groups": 1}, ValueError, "top_k must be from 1 to 5"),
        ({"groups": 2}, ValueError, "do not make 2 equal groups"),
        ({"top_groups": 2}, ValueError, "top_groups must be from 1 to 1"),
        ({"scoring": "tanh"}, ValueError, "softmax or sigmoid"),
        ({"scale": math.nan}, ValueError, "scale must be from"),
        ({"selection_bias": x[0]}, ValueError, r"selection_bias must have shape \[45\]"),
    ]:
        with pytest.raises(error, match=message):
            nk.route(**{"x": x, "weight": weight, "top_k": 2} | change)


@pytest.mark.parametrize(("gpu", "experts", "hidden"), [("t4", 1024, 4096), ("h100", 256, 7168)])
def test_they_build_without_spills(gpu, experts, hidden):
    for program in plan.programs(plan.RouterProblem(experts, hidden, "fp16"), gpu_target(gpu)):
        built_well(program)
