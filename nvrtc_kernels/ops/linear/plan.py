"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from functools import lru_cache

from ...jit.program import Program
from ...jit.target import Target
from ..gemm.fp8 import GATE, most_plain_rows, wants_fp8
from ..gemm.plan import MAX_ROWS
from ..gemm.problem import LinearProblem
from ..gemm.quantizer import Quantizer
from ..gemm.tiling import cheapest
from ..hardware import require_arithmetic
from .rule import SKINNY_TOKENS, skinny_kernels, wide_kernels
from .tilings import LinearTiling


@lru_cache(maxsize=16384)
def choose_tiling(problem: LinearProblem, target: Target, bucket: int) -> LinearTiling:
    """A call that keeps 16 bits asks for the plain problem's."""
    require_arithmetic(problem.dtype, target)
    problem = problem.ungated
    if bucket <= SKINNY_TOKENS[-1] or problem.batch_invariant:
        return skinny_kernels(problem, target)[SKINNY_TOKENS.index(min(bucket, SKINNY_TOKENS[-1]))]
    launches = (each for kernel in wide_kernels(problem, target) for each in kernel.schedules())
    return cheapest(launches, problem, target, bucket)


def all_tilings(problem: LinearProblem, target: Target) -> list[LinearTiling]:
    """Every kernel that any number of rows can ask for, with 16-bit activations."""
    tilings = [choose_tiling(problem.plain, target, tokens) for tokens in SKINNY_TOKENS]
    if not problem.batch_invariant:
        tilings += wide_kernels(problem.plain.ungated, target)
    return list(dict.fromkeys(tilings))


def programs(problem: LinearProblem, target: Target) -> list[Program]:
    """Both paths where there is a gate, since it may open after prewarm."""
    plain, tilings = problem.plain, all_tilings(problem, target)
    if not (wants_fp8(problem, MAX_ROWS) and target.has.fp8_mma):
        return [tiling.program(plain, target) for tiling in tilings]
    if not GATE.applies(target):
        buckets = 8, *range(16, most_plain_rows(problem) + 1, 16)
        chosen = {choose_tiling(plain, target, bucket) for bucket in buckets}
        tilings = [tiling for tiling in tilings if chosen.intersection(tiling.schedules())]
    quantized = [tiling.program(problem, target) for tiling in wide_kernels(problem.ungated, target)]
    return [*(tiling.program(plain, target) for tiling in tilings), Quantizer.of(problem).program(target), *quantized]
