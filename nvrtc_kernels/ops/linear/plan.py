"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from functools import lru_cache

from ...jit.program import Program
from ...jit.target import Target
from ..gemm.problem import LinearProblem
from ..gemm.tiling import cheapest
from ..hardware import require_arithmetic
from .rule import SKINNY_TOKENS, skinny_kernels, wide_kernels
from .tilings import LinearTiling


@lru_cache(maxsize=16384)
def choose_tiling(problem: LinearProblem, target: Target, bucket: int) -> LinearTiling:
    require_arithmetic(problem.dtype, target)
    if bucket <= SKINNY_TOKENS[-1] or problem.batch_invariant:
        return skinny_kernels(problem, target)[SKINNY_TOKENS.index(min(bucket, SKINNY_TOKENS[-1]))]
    return cheapest(wide_kernels(problem, target), problem, target, bucket)


def all_tilings(problem: LinearProblem, target: Target) -> list[LinearTiling]:
    """Every kernel that any number of rows can ask for."""
    tilings = [choose_tiling(problem, target, tokens) for tokens in SKINNY_TOKENS]
    if not problem.batch_invariant:
        tilings += wide_kernels(problem, target)
    return list(dict.fromkeys(tilings))


def programs(problem: LinearProblem, target: Target) -> list[Program]:
    return [tiling.program(problem, target) for tiling in all_tilings(problem, target)]
