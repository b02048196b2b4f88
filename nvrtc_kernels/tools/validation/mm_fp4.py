"""SM120's kernels for four-bit operands against the portable one."""

from collections.abc import Callable, Iterator
from itertools import cycle

import torch
from torch import Tensor

from ...ops.mm_fp4.problem import MmFp4Problem
from ...ops.mm_fp4.runner import Runner
from ...quant.packed import DTYPE_NAMES
from ...quant.swizzle import swizzle
from ..bench.timing import copies_for
from .comparison import Comparison

_NAN = 0x7F
_Operand = tuple[Tensor, Tensor]
# N, K, dtype, rows and the range of scale bytes. In a narrow range every block counts, and so does every wrong one.
CHECKED = (
    (16, 64, torch.float16, (1, 8), (0x30, 0x48)),
    (137, 336, torch.bfloat16, (1, 13, 32), (0x00, 0x10)),
    (4641, 4112, torch.float16, (7, 16, 29, 300), (0x00, _NAN)),
    (20000, 672, torch.bfloat16, (3, 9, 32, 1100), (0x30, 0x48)),
)
TIMED = ((34816, 5120), (5120, 17408), (248320, 5120))  # Qwen3.8-27B's gate_up, down and lm_head
TIMED_ROWS, TIMED_WIDE_ROWS = (1, 9, 16), (256, 2048)


def compare(device: int) -> Iterator[Comparison]:
    for n, k, dtype, rows, scales in CHECKED:
        yield from _compare_layer(device, n, k, dtype, rows, scales, timed=False)
    for n, k in TIMED:
        timed_rows = TIMED_ROWS + TIMED_WIDE_ROWS * (n < 100_000)  # an output head gets few rows
        yield from _compare_layer(device, n, k, torch.bfloat16, timed_rows, (0x60, _NAN), timed=True)


def _compare_layer(
    device: int, n: int, k: int, dtype: torch.dtype, rows: tuple[int, ...], scales: tuple[int, int], timed: bool
) -> Iterator[Comparison]:
    runners = [Runner(MmFp4Problem(n, k, DTYPE_NAMES[dtype]), device, native) for native in (True, False)]
    weights = [_operand(n, k, scales, device)]
    if timed:  # one weight can fit in these cards' L2
        weights += [(weights[0][0].clone(), weights[0][1].clone()) for _ in range(1, copies_for(n * k * 9 // 16))]
    largest_scale = float(torch.tensor(scales[1] - 1, dtype=torch.uint8).view(torch.float8_e4m3fn))
    for m in rows:
        a = _operand(m, k, scales, device)
        alpha = (torch.rand(1 if timed else m, device=device) + 0.5) / (largest_scale**2 * k**0.5)
        native, portable = (_call(runner, a, weights, alpha, dtype, poison=not timed) for runner in runners)
        # The products are exact, so only the order of the sums differs, and with it perhaps the last bit.
        tolerance, kernel = 2 * torch.finfo(dtype).eps, runners[0].resolve(m)[0].program.name
        yield Comparison(f"{n} x {k}, M = {m}", native, portable, tolerance, timed, kernel)


def _call(
    runner: Runner, a: _Operand, weights: list[_Operand], alpha: Tensor, dtype: torch.dtype, poison: bool
) -> Callable[[], Tensor]:
    out, turns = alpha.new_full((len(a[0]), runner.problem.n), torch.nan, dtype=dtype), cycle(weights)

    def call() -> Tensor:
        codes, scales = next(turns)
        return runner.run(a[0], codes.T, a[1], scales, alpha, out.fill_(torch.nan) if poison else out)

    return call


def _operand(rows: int, k: int, scales: tuple[int, int], device: int) -> _Operand:
    """Random codes and scales, with NaN in the scales' padding."""
    codes = torch.randint(0, 256, (rows, k // 2), dtype=torch.uint8, device=device)
    chosen = torch.randint(*scales, (rows, k // 16), dtype=torch.uint8, device=device)
    return codes, swizzle(chosen ^ _NAN) ^ _NAN
