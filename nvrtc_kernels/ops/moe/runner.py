"""Launches one layer's kernels on CUDA tensors whose shapes, dtypes and devices are already checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.program import Program
from ...jit.streams import current_stream
from ...quant.formats import ceil_div
from ..arguments import row_stride_of
from ..gemm.runner import GemmRunner
from .plan import MAX_SPAN, Plan, all_plans, choose_plan, tokens_per_pass
from .problem import MoeProblem
from .programs import sum_grid
from .reference import Stack
from .tilings import gemms

_ROUTES_PER_CTA = 1024


class _Pass(NamedTuple):
    """What follows from a call's size."""

    tokens: int
    launches: list[tuple[Kernel, int]]  # with their grids, in order
    groups: int
    group_sizes: tuple[int, int]
    # The workspace holds the activations, and at these offsets the experts' outputs, the groups and their routes.
    offsets: tuple[int, int, int]
    workspace_bytes: int


class Runner(GemmRunner[MoeProblem, _Pass]):
    op = "moe"

    def resolve(self, tokens: int, top_k: int, plan: Plan | None = None) -> _Pass:
        """`plan` overrides the choice, for tuning."""
        problem, target = self.problem, self.target
        size = tokens_per_pass(problem, tokens, top_k)
        plan, routes = plan or choose_plan(problem, target, size, top_k), size * top_k
        groups, output_bytes = plan.most_groups(problem.experts, routes), problem.hidden * (4 if plan.floats else 2)
        up, down = gemms(problem)
        grids = [min(ceil_div(routes, _ROUTES_PER_CTA), target.sms)] if plan.sorts else []
        grids += [plan.up.grid(up, target, groups), plan.down.grid(down, target, groups)]
        grids += [sum_grid(problem, size, plan.floats)]
        kernels = map(self._kernel, plan.programs(problem, target))
        outputs_at = ceil_div(2 * routes * problem.width, 128) * 128
        groups_at = outputs_at + routes * output_bytes
        routes_at = groups_at + 8 * groups * plan.sorts
        total = routes_at + 4 * groups * plan.tokens * plan.sorts
        launches = list(zip(kernels, grids, strict=True))
        resolved = _Pass(size, launches, groups, (plan.tokens, plan.up.step), (outputs_at, groups_at, routes_at), total)
        return self._remember((tokens, top_k), resolved)

    def _kernel(self, program: Program) -> Kernel:
        return self._load((program.name, repr(program.params)), lambda *_: program)

    def load_all(self) -> None:
        for plan in all_plans(self.problem, self.target):
            for program in plan.programs(self.problem, self.target):
                self._kernel(program)

    def run(self, x: Tensor, up: Stack, down: Stack, ids: Tensor, weights: Tensor, out: Tensor | None) -> Tensor:
        hidden, top_k = self.problem.hidden, ids.shape[-1]
        tokens = x.numel() // hidden
        if tokens == 0:
            return x.new_empty(x.shape) if out is None else out
        each = self._by_size.get((tokens, top_k)) or self.resolve(tokens, top_k)
        if not 0 < (x_stride := _usable_stride(x)) * each.tokens <= MAX_SPAN:
            x, x_stride = x.clone(memory_format=torch.contiguous_format), hidden
        ids, weights = ids.contiguous(), weights.contiguous()

        y, y_stride = out, 0 if out is None else _usable_stride(out)
        if y is not None and y_stride:
            # The sum reads the ids and the weights while it writes y, and a later pass reads x.
            start = y.data_ptr()
            end = start + 2 * tokens * y_stride
            spans = [(ids, ids.nbytes), (weights, weights.nbytes), (x, 2 * tokens * x_stride * (each.tokens < tokens))]
            if any(size and start < tensor.data_ptr() + size and tensor.data_ptr() < end for tensor, size in spans):
                y_stride = 0
        if y is None or not y_stride:
            y, y_stride = x.new_empty(x.shape), hidden

        for first in range(0, tokens, each.tokens):
            if (left := tokens - first) < each.tokens:
                each = self._by_size.get((left, top_k)) or self.resolve(left, top_k)
            rows = (x.data_ptr() + 2 * first * x_stride, x_stride), (y.data_ptr() + 2 * first * y_stride, y_stride)
            self._launch(each, *rows, up, down, ids, weights, first * top_k)
        return y if out is None or out is y else out.copy_(y)

    def _launch(
        self,
        each: _Pass,
        x: tuple[int, int],
        y: tuple[int, int],
        up: Stack,
        down: Stack,
        ids: Tensor,
        weights: Tensor,
        first_route: int,
    ) -> None:
        """`x` and `y` are an address and a row stride."""
        top_k, stream = ids.shape[-1], current_stream(self.device)
        # torch's allocator orders the workspace's reuse on the stream, and keeps it alive for a captured graph.
        workspace = ids.new_empty(each.workspace_bytes, dtype=torch.uint8)
        activations = workspace.data_ptr()
        outputs, groups, routes = (activations + offset for offset in each.offsets)
        choices = ids.data_ptr() + first_route * ids.itemsize, ids.itemsize == 8, self.problem.experts
        *sort, first, second, last = each.launches
        if sort:
            kernel, grid = sort[0]
            kernel.launch(grid, stream, (*choices, groups, routes, each.tokens * top_k, each.groups, *each.group_sizes))
        else:
            groups = routes = 0
        common = groups, routes, each.groups, x[1] // 8, ceil_div(2**31, top_k)
        for (kernel, grid), (tiles, scales), *buffers in (
            (first, up, x[0], activations),
            (second, down, activations, outputs),
        ):
            kernel.launch(grid, stream, (*choices, tiles.data_ptr(), scales.data_ptr(), *buffers, *common))
        address = weights.data_ptr() + first_route * weights.itemsize
        factors = (address, 0) if weights.itemsize == 4 else (0, address)
        last[0].launch(last[1], stream, (*choices, *factors, outputs, *y, top_k))


def _usable_stride(tensor: Tensor) -> int:
    """The distance between the tensor's rows, or 0 if the kernels cannot use it in place."""
    stride = tensor.shape[-1] if tensor.is_contiguous() else row_stride_of(tensor)
    return stride if stride % 8 == 0 and tensor.data_ptr() % 16 == 0 else 0
