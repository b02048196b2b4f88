"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from functools import lru_cache, partial

from ...jit.program import Program
from ...jit.target import Target
from ..gemm.problem import LinearProblem
from ..hardware import require_arithmetic
from .skinny_rule import SKINNY_TOKENS, skinny_tiling
from .tilings import Tiling
from .wide_rule import wide_cost, wide_tilings

# A layer's wide kernels are the best ones for these numbers of rows, each only if it beats the kernels before it
# by the factor given: the sizes in between get their own just to level a cliff. A call takes the cheapest kernel.
_PROBES = dict.fromkeys((4096, 1024, 512, 256, 128, 64), 1.03) | dict.fromkeys((640, 384, 288, 192, 144, 96), 1.1)


@lru_cache(maxsize=16384)
def choose_tiling(problem: LinearProblem, target: Target, bucket: int) -> Tiling:
    require_arithmetic(problem.dtype, target)
    if bucket <= SKINNY_TOKENS[-1] or problem.batch_invariant:
        return skinny_tiling(problem, target, min(bucket, SKINNY_TOKENS[-1]))
    return min(_wide_kernels(problem, target), key=lambda tiling: wide_cost(tiling, problem, target, bucket))


@lru_cache(maxsize=1024)
def _wide_kernels(problem: LinearProblem, target: Target) -> list[Tiling]:
    kernels: list[Tiling] = []
    for rows, gain in _PROBES.items():
        cost = partial(wide_cost, problem=problem, target=target, rows=rows)
        best = min(wide_tilings(problem, target, rows), key=cost)
        if all(gain * cost(best) < cost(kernel) for kernel in kernels):
            kernels.append(best)
    return kernels


def all_tilings(problem: LinearProblem, target: Target) -> list[Tiling]:
    """Every kernel that any number of rows can ask for."""
    tilings = [choose_tiling(problem, target, tokens) for tokens in SKINNY_TOKENS]
    if not problem.batch_invariant:
        tilings += _wide_kernels(problem, target)
    return list(dict.fromkeys(tilings))


def programs(problem: LinearProblem, target: Target) -> list[Program]:
    return [tiling.variant(problem, target).program for tiling in all_tilings(problem, target)]
