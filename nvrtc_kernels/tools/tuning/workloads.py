"""Random tensors for a layer's calls, and the reference's results for the first or last few rows of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...ops.attention.api import flash_attn_func
from ...ops.attention.call import Inputs, make_options
from ...ops.attention.problem import AttentionProblem
from ...ops.attention.runner import Call as AttentionCall
from ...ops.gemm.problem import LinearProblem
from ...ops.gemm.reference import linear_reference
from ...ops.linear.runner import Runner as LinearRunner
from ...ops.moe.problem import MoeProblem
from ...ops.moe.reference import Stack, moe_reference
from ...ops.moe.runner import Runner as MoeRunner
from ...quant.formats import ceil_div
from ...quant.packed import TORCH_DTYPES
from ..bench import contenders, moe_contenders
from ..bench.timing import Call, copies_for
from .bands import Rows, Sequences

_CHECKED_ROWS = 4
_ENOUGH_PRODUCTS = 2**37  # for a steady timing: some hundred microseconds on Hopper
_MOST_CACHES = 64
_MOST_WEIGHTS = 128  # with more, a tiny layer would spend its budget on capturing graphs


@dataclass(frozen=True)
class Case:
    # For a choice, calls that write `out`. Each reads other memory, so that none finds it in L2.
    calls: Callable[[Any], list[Call]]
    out: Tensor
    checked: slice
    exact: Tensor  # the reference's out[checked], for the first of the calls
    tolerance: float  # of each element, relative to the largest magnitude in its row
    read_bytes: int  # of weights, or of K and V
    repeats: int  # how many calls are enough where only arithmetic counts; otherwise 0


def _repeats(is_long: bool, products: int) -> int:
    return is_long * min(max(2, _ENOUGH_PRODUCTS // products), 24)


class Linear:
    def __init__(self, problem: LinearProblem, device: str) -> None:
        work = contenders.Workload(problem, device)
        self.problem, self.nbytes, self.weights = problem, work.nbytes, work.copies(_MOST_WEIGHTS)
        w, self.runner = self.weights[0], LinearRunner(problem, self.weights[0]._tiles.get_device())
        self.first_rows = torch.randn(_CHECKED_ROWS, problem.k, dtype=work.dtype, device=device)
        fp8 = bool(problem.input_format)
        self.exact = linear_reference(self.first_rows, w._tiles, w._scales, None, problem.format, problem.n, fp8=fp8)

    def case(self, call: Rows) -> Case:
        rows, checked = call.size, slice(min(call.size, _CHECKED_ROWS))
        x, out = self.exact.new_empty(rows, self.problem.k).normal_(), self.exact.new_empty(rows, self.problem.n)
        x[checked] = self.first_rows[checked]

        def calls(tiling: Any) -> list[Call]:
            self.runner.resolve(rows, tiling)
            return [partial(self.runner.run, x, w._tiles, w._scales, None, out) for w in self.weights]

        repeats = _repeats(rows > 256, out.numel() * self.problem.k)
        return Case(calls, out, checked, self.exact[checked], 0.02, self.nbytes, repeats)


class Experts:
    def __init__(self, problem: MoeProblem, device: str) -> None:
        self.problem, self.work = problem, moe_contenders.Workload(problem, device)
        random = partial(torch.randn, problem.experts, dtype=self.work.dtype, device=device)
        biases = [random(layer.n) if problem.has_bias else None for layer in (problem.up, problem.down)]
        self.stacks: list[tuple[Stack, Stack]] = [
            ((up._tiles, up._scales, biases[0]), (down._tiles, down._scales, biases[1]))
            for up, down in self.work.copies
        ]
        self.runner = MoeRunner(problem, self.stacks[0][0][0].get_device())

    def case(self, call: Rows) -> Case:
        batch, checked = self.work.batch(call.size, call.top_k), slice(_CHECKED_ROWS)
        out, (twin, few) = torch.empty_like(batch.x), batch.routings[0]
        # The other tokens stay, without routes, since their number decides whether activations are FP8.
        few = few.clone()
        few[_CHECKED_ROWS:] = -1
        exact = moe_reference(self.problem, batch.x, *self.stacks[twin], few, batch.weights)[checked].clone()

        def calls(plan: Any) -> list[Call]:
            self.runner.resolve(call.size, call.top_k, plan)
            run = partial(self.runner.run, batch.x, weights=batch.weights, out=out)
            return [partial(run, *self.stacks[twin], ids) for twin, ids in batch.routings]

        # An activation that lies near a tie may round to either E4M3 neighbour.
        tolerance = 0.08 if self.problem.input_format else 0.03
        repeats = _repeats(call.size > 256, 3 * call.top_k * out.numel() * self.problem.width)
        return Case(calls, out, checked, exact, tolerance, batch.touched_bytes, repeats)


class Attention:
    """As engines call it: queries end to end, uneven lengths, and pages in no order."""

    def __init__(self, problem: AttentionProblem, device: str) -> None:
        self.problem, self.device = problem, device

    def case(self, call: Sequences) -> Case:
        layer, batch, is_long = self.problem, len(call.keys), call.queries == call.keys
        random = partial(torch.randn, dtype=TORCH_DTYPES[layer.dtype], device=self.device)
        integers = partial(torch.tensor, dtype=torch.int32, device=self.device)
        q, out = (random(sum(call.queries), layer.heads, dim) for dim in (layer.head_dim, layer.value_dim))
        q = q.to(torch.float8_e4m3fn) if layer.fp8_q else q
        qv, softcap = random(out.shape) if layer.absorbed else None, 30.0 * layer.softcap
        page_size = layer.page_size or max(call.keys)
        pages = ceil_div(max(call.keys), page_size)
        cache = random(batch * pages, page_size, layer.kv_heads, layer.head_dim + layer.value_dim)
        cache = cache.to(torch.float8_e4m3fn) if layer.fp8_kv else cache
        table = torch.randperm(batch * pages, device=self.device).int().view(batch, pages) if layer.page_size else None
        given = dict.fromkeys(Inputs._fields) | {"q": q, "qv": qv, "page_table": table}
        given |= {"cu_seqlens_q": integers([0, *accumulate(call.queries)]), "seqused_k": integers(call.keys)}

        def keys_and_values(buffer: Tensor) -> dict[str, Tensor]:
            return {"k": buffer[..., : layer.head_dim], "v": buffer[..., layer.head_dim :]}

        read_bytes = call.size * layer.kv_heads * layer.key_bytes
        copies = (cache.clone() for _ in range(0 if is_long else min(copies_for(read_bytes), _MOST_CACHES) - 1))
        inputs = [Inputs._make((given | keys_and_values(each)).values()) for each in (cache, *copies)]
        options = make_options(None, call.causal, None, 0, softcap, 0, 0, False, layer.ver, max(call.queries))

        def calls(tiling: Any) -> list[Call]:
            launch = AttentionCall(inputs[0], options, out, tiling)
            return [partial(launch.run, each, out) for each in inputs]

        checked = slice(-min(call.queries[-1], _CHECKED_ROWS), None)
        last = cache[-1:] if table is None else cache.view(torch.uint8)[table[-1]].view(cache.dtype)
        k, v = keys_and_values(last.flatten(0, 1)[None, : call.keys[-1]].cpu()).values()
        last_qv = None if qv is None else qv[None, checked].cpu()
        exact = flash_attn_func(
            q[None, checked].cpu().to(out.dtype), k, v, qv=last_qv, causal=call.causal, softcap=softcap
        )
        repeats = _repeats(is_long, out.numel() * max(call.keys))
        return Case(calls, out, checked, exact[0].to(self.device), 0.05, read_bytes, repeats)


WORKLOADS: dict[str, Any] = {"linear": Linear, "moe": Experts, "attention": Attention}
