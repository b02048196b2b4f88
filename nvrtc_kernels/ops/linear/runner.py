"""Launches one layer's kernels on CUDA tensors whose shapes, dtypes and devices are already checked."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.streams import current_stream
from ...jit.tensor_map import NO_MAP, matrix_map
from ..arguments import row_stride_of
from ..gemm.fp8 import admits_fp8, wants_fp8
from ..gemm.plan import bucket_of
from ..gemm.problem import LinearProblem
from ..gemm.quantizer import Quantizer
from ..gemm.runner import GemmRunner, bias_addresses
from ..ticket import TICKET
from .plan import choose_tiling, programs
from .space import LinearSpace, band_of
from .tilings import NO_LINK, LinearTiling


class _Launch(NamedTuple):
    """What follows from a call's number of rows."""

    kernel: Kernel
    grid: int
    x_rows: tuple[int, ...]  # of each tensor map's tile
    y_rows: int  # likewise, or 0
    quantizer: tuple[Kernel, int] | None  # with its grid
    shares: tuple[int, ...]  # stream-K's
    # The workspace holds the quantised activations, and from this offset on stream-K's parts.
    parts_at: int
    workspace_bytes: int
    no_link: tuple[int, ...]  # what a kernel that takes a link gets without one


class Runner(GemmRunner[LinearProblem, _Launch]):
    op, space = "linear", LinearSpace

    def resolve(self, rows: int, tiling: LinearTiling | None = None) -> _Launch:
        """`tiling` overrides the plan, for tuning."""
        problem, target, bucket = self.problem, self.target, bucket_of(rows)
        if not (tiling or (wants_fp8(problem, rows) and admits_fp8(target, self.device))):
            problem = problem.plain
        tiling = tiling or self.tuned.choices.get(band_of(problem, rows)) or choose_tiling(problem, target, bucket)
        quantizer, parts_at = None, 0
        if problem.input_format:
            plan = Quantizer.of(problem)
            quantizer, parts_at = (self._load_program(plan.program(target)), plan.grid(rows)), plan.bytes(rows)
        *shares, parts_bytes = tiling.stream_k(problem, target, rows) or (0,)
        maps = tiling.x_tile_rows(problem, target, rows), tiling.y_tile_rows(problem, target)
        gemm = self._load_program(tiling.program(problem, target)), tiling.grid(problem, target, rows)
        workspace = parts_at, parts_at + parts_bytes
        return self._remember(
            rows, _Launch(*gemm, *maps, quantizer, tuple(shares), *workspace, NO_LINK * tiling.takes_link)
        )

    def load_all(self) -> None:
        for program in programs(self.problem, self.target) + self.tuned.programs:
            self._load_program(program)

    def quantizes(self, rows: int) -> bool:
        return bool(rows and (self._by_size.get(rows) or self.resolve(rows)).quantizer)

    def run(
        self,
        x: Tensor,
        tiles: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
        quantize: Callable[[int, int], None] | None = None,
        link: tuple[float, ...] = (),
    ) -> Tensor:
        """`quantize` takes the quantiser's place, and is given the addresses of its result and of the input scale.

        `link` has the fields of LINK, for a call of up to 32 rows.
        """
        n, k = self.problem.outputs, self.problem.k
        m = x.numel() // k
        if m == 0:
            return x.new_empty((*x.shape[:-1], n)) if out is None else out
        launch = self._by_size.get(m) or self.resolve(m)
        kernel, grid, x_rows, y_rows, quantizer, shares, parts_at, scratch, no_link = launch

        x_stride = k if x.is_contiguous() else row_stride_of(x)
        x_address = x.data_ptr()
        if not x_stride or x_stride % 8 or x_address % 16:
            x = x.clone(memory_format=torch.contiguous_format)
            x_stride, x_address = k, x.data_ptr()
        bias_address = float_bias = narrow_bias = 0
        if bias is not None:
            bias = bias.contiguous()
            float_bias, narrow_bias = bias_addresses(bias)
            bias_address = float_bias or narrow_bias

        y, y_stride = out, n
        if out is not None:
            y_stride = n if out.is_contiguous() else row_stride_of(out)
            start = out.data_ptr()
            end = start + 2 * (m - 1) * y_stride + 2 * n
            overlaps_x = start < x_address + 2 * (m - 1) * x_stride + 2 * k and x_address < end
            overlaps_bias = bias is not None and start < bias_address + bias.nbytes and bias_address < end
            if not y_stride or overlaps_x or overlaps_bias:
                y, y_stride = None, n
        if y is None:
            y = x.new_empty(m, n) if x.dim() == 2 else x.new_empty(*x.shape[:-1], n)

        y_address, stream = y.data_ptr(), current_stream(self.device)
        workspace = 0
        if scratch:
            # torch's allocator orders its reuse on the stream, and keeps it alive for a captured graph.
            held = tiles.new_empty(scratch)
            workspace = held.data_ptr()
        if quantizer:
            input_scale = scales.data_ptr() + scales.nbytes - 4
            if quantize:
                quantize(workspace, input_scale)
            else:
                quantizer[0].launch(quantizer[1], stream, (x_address, workspace, input_scale, x_stride, m))
            x_address, x_stride, k = workspace, k // 2, k // 2
        leading: tuple[object, ...] = ()
        for rows in x_rows:
            leading += (matrix_map(self.device, x_address, m, k, x_stride, rows),)
        if y_rows:
            aligned = (y_address | 2 * y_stride | 2 * n) % 16 == 0  # the kernel makes the same test
            y_map = matrix_map(self.device, y_address, m, n, y_stride, y_rows) if aligned else NO_MAP
            leading += (y_map, workspace + parts_at, TICKET, *shares)
        pointers = tiles.data_ptr(), scales.data_ptr(), float_bias, narrow_bias, x_address, y_address
        kernel.launch(grid, stream, leading + (link or no_link) + pointers + (x_stride, y_stride, m))
        return y if out is None or out is y else out.copy_(y)
