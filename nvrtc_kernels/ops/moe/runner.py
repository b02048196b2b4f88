"""Launches one layer's kernels on CUDA tensors whose shapes, dtypes and devices are already checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.streams import current_stream
from ...quant.formats import ceil_div
from ..arguments import row_stride_of
from ..gemm.fp8 import admits_fp8
from ..gemm.quantizer import Quantizer
from ..gemm.runner import GemmRunner
from .plan import MAX_SPAN, Plan, choose_plan, programs, tokens_per_pass, wants_fp8
from .problem import MoeProblem
from .programs import sum_grid
from .reference import Stack
from .space import MoeSpace, band_of
from .tilings import MoeTiling

_ROUTES_PER_CTA = 1024
_Launch = tuple[Kernel, int]  # with its grid


class _Gemm(NamedTuple):
    """One GEMM of a pass. Places are offsets in the workspace."""

    launch: _Launch
    quantizer: _Launch | None
    quantized_at: int  # where the quantiser writes
    outputs_at: int


class _Pass(NamedTuple):
    """What follows from a call's size."""

    tokens: int
    sort: _Launch | None
    up: _Gemm
    down: _Gemm
    sum: _Launch | None  # unless the second GEMM does that
    groups: int
    group_sizes: tuple[int, int]
    groups_at: int
    routes_at: int
    workspace_bytes: int


class Runner(GemmRunner[MoeProblem, _Pass]):
    op, space = "moe", MoeSpace

    def resolve(self, tokens: int, top_k: int, plan: Plan | None = None) -> _Pass:
        """`plan` overrides the choice, for tuning."""
        problem, target = self.problem, self.target
        size = tokens_per_pass(problem, tokens, top_k)
        if plan is None:
            fp8 = wants_fp8(problem, size, top_k) and admits_fp8(target, self.device)
            served = problem if fp8 else problem.plain
            plan = self.tuned.choices.get(band_of(served, size, top_k)) or choose_plan(served, target, size, top_k)
        routes, kernels, used = size * top_k, map(self._load_program, plan.programs(problem, target)), 0
        groups = plan.most_groups(problem.experts, routes)

        def reserve(size: int) -> int:
            nonlocal used
            start, used = used, used + size + 127 & -128
            return start

        def gemm(index: int, tiling: MoeTiling, rows: int, output_bytes: int, units: int = groups) -> _Gemm:
            quantizer, layer = plan.quantizers(problem)[index], plan.gemms(problem)[index]
            before = (next(kernels), quantizer.grid(rows)) if quantizer else None
            places = reserve(quantizer.bytes(rows) if quantizer else 0), reserve(output_bytes)
            return _Gemm((next(kernels), tiling.grid(layer, target, units)), before, *places)

        sort = (next(kernels), min(ceil_div(routes, _ROUTES_PER_CTA), target.sms)) if plan.sorts else None
        is_fused = plan.up.quantizes(plan.gemms(problem)[0])
        up = gemm(
            0, plan.up, size, Quantizer.of(problem.down).bytes(routes) if is_fused else 2 * routes * problem.width
        )
        if plan.sums_in_gemm:
            down, total = gemm(1, plan.down, routes, 0, size), None
        else:
            down = gemm(1, plan.down, routes, routes * problem.hidden * (4 if plan.floats else 2))
            total = next(kernels), sum_grid(problem, size, plan.floats)
        places = reserve(8 * groups * plan.sorts), reserve(4 * groups * plan.tokens * plan.sorts)
        resolved = _Pass(size, sort, up, down, total, groups, (plan.tokens, plan.up.step), *places, used)
        return self._remember((tokens, top_k), resolved)

    def load_all(self) -> None:
        for program in programs(self.problem, self.target) + self.tuned.programs:
            self._load_program(program)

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
        base, count = workspace.data_ptr(), each.tokens * top_k
        choices = ids.data_ptr() + first_route * ids.itemsize, ids.itemsize == 8, self.problem.experts
        groups = routes = 0
        if each.sort:
            groups, routes = base + each.groups_at, base + each.routes_at
            each.sort[0].launch(each.sort[1], stream, (*choices, groups, routes, count, each.groups, *each.group_sizes))
        common = groups, routes, each.groups, x[1] // 8, ceil_div(2**31, top_k)
        (inputs, stride), rows = x, each.tokens
        factors = _float_or_narrow(weights, first_route)
        for gemm, (tiles, scales, bias) in ((each.up, up), (each.down, down)):
            (kernel, grid), quantizer, quantized_at, outputs_at = gemm
            if quantizer:
                input_scale = scales.data_ptr() + scales.nbytes - 4
                quantizer[0].launch(quantizer[1], stream, (inputs, base + quantized_at, input_scale, stride, rows))
                inputs = base + quantized_at
            sums = gemm is each.down and not each.sum
            outputs = y[0] if sums else base + outputs_at
            buffers = tiles.data_ptr(), scales.data_ptr(), *_float_or_narrow(bias), inputs, outputs
            kernel.launch(grid, stream, (*choices, *buffers, *common, rows, count, *(*factors, y[1], top_k) * sums))
            inputs, stride, rows = outputs, self.problem.width, count
        if each.sum:
            each.sum[0].launch(each.sum[1], stream, (*choices, *factors, inputs, *y, top_k))


def _float_or_narrow(tensor: Tensor | None, first: int = 0) -> tuple[int, int]:
    """The address of an element, as the kernels take it: in the first place for fp32, and in the second for 16 bits."""
    if tensor is None:
        return 0, 0
    address = tensor.data_ptr() + first * tensor.itemsize
    return (address, 0) if tensor.itemsize == 4 else (0, address)


def _usable_stride(tensor: Tensor) -> int:
    """The distance between the tensor's rows, or 0 if the kernels cannot use it in place."""
    stride = tensor.shape[-1] if tensor.is_contiguous() else row_stride_of(tensor)
    return stride if stride % 8 == 0 and tensor.data_ptr() % 16 == 0 else 0
