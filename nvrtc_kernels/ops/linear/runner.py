"""Launches one layer's kernels on CUDA tensors whose shapes, dtypes and devices are already checked."""

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.streams import current_stream
from ...jit.tensor_map import NO_MAP, matrix_map
from ..arguments import row_stride_of
from ..gemm.plan import bucket_of
from ..gemm.problem import LinearProblem
from ..gemm.runner import GemmRunner, bias_addresses
from .plan import all_tilings, choose_tiling
from .tilings import LinearTiling

_Launch = tuple[Kernel, int, int, int]  # the kernel, its grid, and the rows of a TMA tile of x and of y, or 0


class Runner(GemmRunner[LinearProblem, _Launch]):
    op = "linear"

    def resolve(self, rows: int, tiling: LinearTiling | None = None) -> _Launch:
        """`tiling` overrides the plan, for tuning."""
        tiling = tiling or choose_tiling(self.problem, self.target, bucket_of(rows))
        maps, grid = tiling.tensor_maps(self.target), tiling.grid(self.problem, self.target, rows)
        x_rows, y_rows = min(rows, tiling.tokens) * (maps > 0), tiling.tokens * (maps > 1)
        return self._remember(rows, (self._load(tiling, tiling.program), grid, x_rows, y_rows))

    def load_all(self) -> None:
        for tiling in all_tilings(self.problem, self.target):
            self._load(tiling, tiling.program)

    def run(self, x: Tensor, tiles: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        n, k = self.problem.n, self.problem.k
        m = x.numel() // k
        if m == 0:
            return x.new_empty((*x.shape[:-1], n)) if out is None else out
        kernel, grid, x_rows, y_rows = self._by_size.get(m) or self.resolve(m)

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

        y_address = y.data_ptr()
        pointers = tiles.data_ptr(), scales.data_ptr(), float_bias, narrow_bias, x_address, y_address
        maps: tuple[bytes, ...] = (matrix_map(self.device, x_address, m, k, x_stride, x_rows),) if x_rows else ()
        if y_rows:
            aligned = (y_address | 2 * y_stride | 2 * n) % 16 == 0  # the kernel makes the same test
            maps += (matrix_map(self.device, y_address, m, n, y_stride, y_rows) if aligned else NO_MAP,)
        kernel.launch(grid, current_stream(self.device), maps + pointers + (x_stride, y_stride, m))
        return y if out is None or out is y else out.copy_(y)
