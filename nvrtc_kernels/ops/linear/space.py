"""What a tuning table may choose for a linear layer."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import replace

from ...jit.program import Program
from ...jit.target import Target
from ..gemm.fp8 import wants_fp8
from ..gemm.problem import LinearProblem
from ..tuning import Space
from .plan import programs
from .rule import SKINNY_TOKENS, candidates
from .tilings import LinearTiling, Skinny

# The most rows of each band.
ROWS = (*SKINNY_TOKENS, 48, 64, 80, 96, 112, 128, 160, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_MOST_SKINNY_ROWS = 256  # without wgmma only the skinny kernel splits K, so it can win up to about here


def band_of(problem: LinearProblem, rows: int) -> str:
    """A call that keeps 16 bits asks for the plain problem's."""
    index = bisect_left(ROWS, min(rows, SKINNY_TOKENS[-1]) if problem.batch_invariant else rows)
    if index == len(ROWS):
        return f"over {ROWS[-1]} rows"  # which no table has
    return f"{ROWS[index - 1] + 1 if index else 1} to {ROWS[index]} rows{', FP8' * bool(problem.input_format)}"


class LinearSpace(Space[LinearProblem, LinearTiling]):
    """Batch-invariant calls have none of their own: they take the small calls' kernels, and so their bits."""

    op = "linear"

    @classmethod
    def of(cls, problem: LinearProblem, target: Target) -> list["LinearSpace"]:
        layers = [replace(problem.plain, batch_invariant=False)]
        layers += [problem] * (wants_fp8(problem, ROWS[-1]) and target.has.fp8_mma)
        return [cls(layer, target) for layer in layers]

    @property
    def stored(self) -> "LinearSpace":
        return LinearSpace(self.problem.ungated, self.target)

    @property
    def label(self) -> str:
        return f"linear {self.problem.label}"

    def _most_rows(self) -> dict[str, int]:
        served = (rows for rows in ROWS if wants_fp8(self.problem, rows) or not self.problem.input_format)
        return {band_of(self.problem, rows): rows for rows in served}

    def bands(self) -> list[str]:
        return list(self._most_rows())

    def candidates(self, band: str) -> list[LinearTiling]:
        rows, widest = self._most_rows()[band], SKINNY_TOKENS[-1]
        kernels = [*candidates(self.problem, self.target, rows)]
        if widest < rows <= _MOST_SKINNY_ROWS and not (self.target.has.wgmma or self.problem.input_format):
            kernels += candidates(self.problem, self.target, widest)
        return [each for kernel in dict.fromkeys(kernels) for each in kernel.schedules()]

    def estimate(self, band: str, choice: LinearTiling) -> float:
        return choice.cost(self.problem, self.target, self._most_rows()[band])

    def bands_of_one_split(self) -> list[str]:
        return [band for band, rows in self._most_rows().items() if rows in SKINNY_TOKENS]

    def split(self, choice: LinearTiling) -> Hashable:
        return (choice.warps, choice.cluster) if isinstance(choice, Skinny) else None

    def programs(self, choice: LinearTiling) -> list[Program]:
        return [choice.program(self.problem, self.target)]

    def rule_programs(self) -> list[Program]:
        return programs(self.problem, self.target)
