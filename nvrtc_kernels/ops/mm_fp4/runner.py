"""Launches the kernels on CUDA tensors whose shapes, dtypes and devices are already checked."""

from functools import cache, cached_property

import torch
from torch import Tensor

from ...jit import driver
from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...jit.target import Target
from ...jit.tensor_map import matrix_map
from ...quant.formats import ATOM_ROWS, MAX_DIM, ceil_div, padded_row_bytes, swizzled_shape
from ...quant.packed import DTYPE_NAMES, TORCH_DTYPES
from ..arguments import row_stride_of, span_bytes
from ..gemm.runner import GemmRunner, bias_addresses
from ..gemm.tma import serving_target
from .plan import GATE, all_tilings, choose_tiling
from .problem import MmFp4Problem, QuantizeProblem
from .programs import ELEMENTWISE_THREADS, quantize_program, widen_program
from .tilings import Fp4Tiling, Wgmma

_Launch = tuple[Kernel, int, Fp4Tiling, bool]  # with its grid, and whether it takes tensor maps


class Runner(GemmRunner[MmFp4Problem, _Launch]):
    """`native` overrules the gate."""

    op = "mm_fp4"

    def __init__(self, problem: MmFp4Problem, device: int, native: bool | None = None) -> None:
        super().__init__(problem, device, driver.device_target(device))
        self.native = GATE.admits(device) if native is None else native
        self._dtype, self._row_bytes = TORCH_DTYPES[problem.dtype], padded_row_bytes(problem.k)

    def resolve(self, rows: int, tiling: Fp4Tiling | None = None) -> _Launch:
        """`tiling` overrides the plan, for tuning."""
        tiling = tiling or choose_tiling(self.problem, self.target, rows, self.native)
        grid = tiling.grid(self.problem, self.target, rows)
        return self._remember(rows, (self._kernel(tiling), grid, tiling, tiling.uses_tma(self.target)))

    def _kernel(self, tiling: Fp4Tiling) -> Kernel:
        if isinstance(tiling, Wgmma):
            self._widen = self._load("widen", widen_program)
        return self._load(tiling, tiling.program)

    def load_all(self) -> None:
        for tiling in all_tilings(self.problem, self.target, self.native):
            self._kernel(tiling)

    def run(
        self, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, out: Tensor | None
    ) -> Tensor:
        """nk.mm_fp4's operands: b is [K / 2, N], and the scales are dense in memory."""
        if b.stride() != (1, self._row_bytes) or b.data_ptr() % 16 or self.problem.k % 32:
            b = self._padded(b.T)
        a_scales = a_scales.clone() if a_scales.data_ptr() % 16 else a_scales
        b_scales = b_scales.clone() if b_scales.data_ptr() % 16 else b_scales
        alpha = None if alpha is None else alpha.contiguous()
        return self.launch(a, a_scales, b, b_scales, alpha, None, None, out)

    def _padded(self, codes: Tensor) -> Tensor:
        """A copy whose rows are 16-byte aligned."""
        padded = codes.new_zeros((*codes.shape[:-1], self._row_bytes), dtype=torch.uint8)
        padded[..., : codes.shape[-1]] = codes.view(torch.uint8)
        return padded

    def launch(
        self,
        a: Tensor,
        a_scales: Tensor,
        b: Tensor,
        b_scales: Tensor,
        alpha: Tensor | None,
        row_scales: Tensor | None,
        bias: Tensor | None,
        out: Tensor | None,
        b_offset: int = 0,
    ) -> Tensor:
        """All but a and out are dense and aligned. The weights' codes start `b_offset` bytes into b."""
        n, k = self.problem.n, self.problem.k
        m, shape = 2 * a.numel() // k, (*a.shape[:-1], n)
        if m == 0:
            return a.new_empty(shape, dtype=self._dtype) if out is None else out
        kernel, grid, tiling, uses_tma = self._by_size.get(m) or self.resolve(m)
        if not a.is_contiguous() or a.data_ptr() % 16 or k % 32:
            a = self._padded(a)

        y, y_stride = out, n
        if out is not None:
            y_stride = n if out.is_contiguous() else row_stride_of(out)
            if not y_stride or _overlaps(out, (a, a_scales, b, b_scales, alpha, bias)):
                y, y_stride = None, n
        if y is None:
            y = a.new_empty(shape, dtype=self._dtype)

        stream, codes = current_stream(self.device), b.data_ptr() + b_offset
        operands = a.data_ptr(), a_scales.data_ptr(), codes, b_scales.data_ptr(), _address(alpha), _address(row_scales)
        maps: tuple[bytes, ...] = ()
        if uses_tma:  # whose maps count in units of 16 bits
            source, width, stride = a, k // 4, self._row_bytes // 2
            b_map = matrix_map(self.device, codes, n, width, stride, 16 * tiling.tiles)
            if isinstance(tiling, Wgmma):
                width = stride = 64 * ceil_div(k, 64)
                source = a.new_empty(m, width, dtype=torch.float16)
                ctas = ceil_div(m * width, 8 * ELEMENTWISE_THREADS)
                self._widen.launch(ctas, stream, (*operands[:2], source.data_ptr(), m))
            maps = matrix_map(self.device, source.data_ptr(), m, width, stride, min(m, tiling.tokens)), b_map
        biases = (0, 0) if bias is None else bias_addresses(bias)
        rest = y.data_ptr(), y_stride, m, alpha is not None and alpha.numel() > 1
        kernel.launch(grid, stream, maps + operands + biases + rest)
        return y if out is None or out is y else out.copy_(y)


class Quantizer:
    def __init__(self, problem: QuantizeProblem, device: int, target: Target | None = None) -> None:
        """`target` overrules the TMA gate."""
        self.problem, self.device, self._target = problem, device, target

    @cached_property
    def kernel(self) -> Kernel:
        target = self._target or serving_target(self.device)
        request = Request("fp4_quantize", self.problem, target.plain)
        return Kernel(quantize_program(self.problem, target), self.device, request)

    def run(
        self,
        x: Tensor,
        scale: Tensor | None,
        inverse: bool,
        swizzled: bool,
        as_flashinfer: bool = False,
        *,
        scale_index: int = 0,
        clear_padding: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """The global scale is element `scale_index` of `scale`."""
        k = self.problem.k
        m = x.numel() // k
        if m > MAX_DIM:
            raise ValueError(f"the input has {m} rows; the limit is {MAX_DIM}")
        rows, columns = swizzled_shape(m, k // 16) if swizzled else (m, k // 16)
        codes = x.new_empty((*x.shape[:-1], k // 2), dtype=torch.uint8)
        scales = codes.new_empty(rows, columns)
        if m == 0:
            return codes, scales
        stride = k if x.is_contiguous() else row_stride_of(x)
        if not stride or stride % 8 or x.data_ptr() % 16:
            x, stride = x.clone(memory_format=torch.contiguous_format), k
        # A thread for each scale of a real row; then one for each word of the last atom row, if that has padding rows.
        k_blocks = ceil_div(k, 64)
        threads = 4 * k_blocks * m + (ATOM_ROWS * k_blocks if clear_padding and rows > m else 0)
        operands = (
            x.data_ptr(),
            _address(scale) + 4 * scale_index,
            codes.data_ptr(),
            scales.data_ptr(),
            stride,
            m,
            inverse,
            as_flashinfer,
            swizzled,
        )
        self.kernel.launch(ceil_div(threads, ELEMENTWISE_THREADS), current_stream(self.device), operands)
        return codes, scales


@cache
def runner_for(n: int, k: int, dtype: torch.dtype, batch_invariant: bool, device: int) -> Runner:
    return Runner(MmFp4Problem(n, k, DTYPE_NAMES[dtype], batch_invariant), device)


@cache
def quantizer_for(k: int, dtype: torch.dtype, device: int) -> Quantizer:
    return Quantizer(QuantizeProblem(k, DTYPE_NAMES[dtype]), device)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _overlaps(out: Tensor, dense_inputs: tuple[Tensor | None, ...]) -> bool:
    start = out.data_ptr()
    end = start + (out.nbytes if out.is_contiguous() else span_bytes(out))
    return any(each is not None and start - each.nbytes < each.data_ptr() < end for each in dense_inputs)
