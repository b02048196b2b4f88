"""One random layer of experts, and each library's way to run it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...jit import driver
from ...jit.launch import Kernel
from ...jit.streams import current_stream
from ...ops.gemm.problem import LinearProblem
from ...ops.moe.op import moe
from ...ops.moe.problem import MoeProblem
from ...ops.moe.programs import sum_grid, sum_program
from ...quant.formats import ceil_div
from ...quant.formats.codec import Checkpoint
from ...quant.packed import TORCH_DTYPES, PackedWeight
from ...quant.quantize import quantized
from . import humming
from .contenders import packed, stored_bytes
from .timing import ROTATED_BYTES, copies_for

Call = Callable[[], Tensor]
_MOST_CALLS = 64
_HUMMING_ACTIVATIONS = {
    "swiglu": ("binary_split", "__fdividef(a, 1.0f + __expf(-a)) * b"),
    "relu2": ("unary", "fmaxf(a, 0.0f) * a"),
}


@dataclass(frozen=True)
class Batch:
    x: Tensor
    weights: Tensor
    # Each call's ids, and the copy of the layer that it runs on. All touch as many experts, but not the same ones.
    routings: list[tuple[int, Tensor]]
    touched_bytes: int


class Workload:
    def __init__(self, problem: MoeProblem, device: str = "cuda") -> None:
        self.problem, self.device = problem, device
        self.dtype = TORCH_DTYPES[problem.dtype]
        self.stored = self._random_stack(problem.up), self._random_stack(problem.down)
        self.nbytes = sum(map(stored_bytes, self.stored))
        first = [packed(stack, self.dtype, problem.input_format) for stack in self.stored]
        count = 1 if self.nbytes >= ROTATED_BYTES else min(copies_for(self.nbytes), _MOST_CALLS)
        self.copies: list[list[PackedWeight]] = [first, *(copy.deepcopy(first) for _ in range(count - 1))]

    def _random_stack(self, layer: LinearProblem) -> Checkpoint:
        """A few different experts, repeated."""
        dense = torch.randn(min(7, self.problem.experts), layer.n, layer.k, dtype=self.dtype, device=self.device)
        which = torch.arange(self.problem.experts, device=self.device) % len(dense)
        return quantized(dense.mul_(layer.k**-0.5), layer.spec).map(lambda _, tensor: tensor[which])

    def batch(self, tokens: int, top_k: int) -> Batch:
        """Each token chooses its experts uniformly."""
        experts = self.problem.experts
        x = torch.randn(tokens, self.problem.hidden, dtype=self.dtype, device=self.device)
        weights, ids = torch.randn(tokens, experts, device=self.device).topk(top_k)
        touched, ranks = ids.unique(return_inverse=True)
        order, nbytes = torch.randperm(experts, device=self.device), self.nbytes // experts * len(touched)
        routings = []
        for call in range(min(max(4, ceil_div(4 * ROTATED_BYTES, nbytes)), _MOST_CALLS)):
            turn, twin = divmod(call, len(self.copies))
            routings.append((twin, order[(ranks + turn * len(touched)) % experts].int()))
        return Batch(x, weights.softmax(1), routings, nbytes)

    def exact(self, batch: Batch) -> Tensor:
        """The last call's result in fp32."""
        ids, y = batch.routings[-1][1], torch.zeros_like(batch.x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            up, down = (_expert(stack, expert).dequantize() for stack in self.stored)
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            h = batch.x[tokens].float() @ up.T
            first, last = h[:, : self.problem.width], h[:, -self.problem.width :]
            h = (torch.nn.functional.silu(first) if self.problem.gated else first.relu()) * last
            y.index_add_(0, tokens, h @ down.T * batch.weights[tokens, slots, None])
        return y

    def ours(self, batch: Batch) -> list[Call]:
        run = partial(moe, activation=self.problem.activation, batch_invariant=self.problem.batch_invariant)
        return [partial(run, batch.x, *self.copies[twin], ids, batch.weights) for twin, ids in batch.routings]

    def humming(self, batch: Batch) -> list[list[Call]]:
        """With and without PDL; empty if Humming is absent or is not compared on these formats.

        Humming has the two GEMMs, here indexed as in vLLM, and the activation. It has no sort and no weighted sum,
        so its routes are sorted before the timing, and it uses our sum.
        """
        if not all(stack.format.bits == 4 and humming.serves(stack.format) for stack in self.stored):
            return []
        return [[self._humming_call(batch, *routing, pdl) for routing in batch.routings] for pdl in (False, True)]

    def _humming_call(self, batch: Batch, twin: int, ids: Tensor, pdl: bool) -> Call:
        from humming.ops import process_input

        problem, device = self.problem, batch.x.get_device()
        up, down = (
            humming.indexed(layers[twin], ids, top_k, pdl)
            for layers, top_k in zip(self._humming_layers, (ids.shape[1], 1), strict=True)
        )
        kind, formula = _HUMMING_ACTIVATIONS[problem.activation]
        add_up, grid = self._sum_kernel, sum_grid(problem, len(ids), floats=False)

        def call() -> Tensor:
            h = process_input(up(batch.x), activation_type=kind, activation_impl=formula, use_pdl=pdl)[0]
            outputs, y = down(h), torch.empty_like(batch.x)
            choices = ids.data_ptr(), False, problem.experts, batch.weights.data_ptr(), 0
            buffers = outputs.data_ptr(), y.data_ptr(), problem.hidden, ids.shape[1]
            add_up.launch(grid, current_stream(device), choices + buffers)
            return y

        return call

    @cached_property
    def _sum_kernel(self) -> Kernel:
        return Kernel(sum_program(self.problem, driver.current_target(), floats=False), torch.cuda.current_device())

    @cached_property
    def _humming_layers(self) -> list[list[Any]]:
        """The copies of the first GEMM's layer, and of the second's."""
        return [humming.layers(stack, self.dtype, len(self.copies), pad_n=128) for stack in self.stored]


def _expert(stack: Checkpoint, expert: int) -> Checkpoint:
    return stack.map(lambda _, tensor: tensor[expert])
