"""Problem and target -> kernels. Pure, so prewarm and serving cannot disagree."""

from dataclasses import replace

from ...jit.gate import Gate
from ...jit.program import Program
from ...jit.target import Target
from ..gemm.plan import bucket_of
from ..gemm.tiling import cheapest
from .problem import MmFp4Problem, QuantizeProblem
from .programs import quantize_program, widen_program
from .rule import TOKENS, skinny_kernels, wide_kernels
from .tilings import Fp4Tiling, Wgmma


def choose_tiling(problem: MmFp4Problem, target: Target, rows: int, native: bool) -> Fp4Tiling:
    bucket, tilings = bucket_of(rows), all_tilings(problem, target, native)
    if bucket <= TOKENS[-1]:
        return next(tiling for tiling in tilings if bucket <= tiling.tokens)
    return cheapest(tilings[len(TOKENS) - 1 :], problem, target, bucket)


def all_tilings(problem: MmFp4Problem, target: Target, native: bool) -> list[Fp4Tiling]:
    """Every kernel of one path that any number of rows can ask for, the narrowest first."""
    layer = replace(problem, batch_invariant=False)
    wide = () if problem.batch_invariant else wide_kernels(layer, target, native)
    return list(dict.fromkeys([*skinny_kernels(layer, target, native), *wide]))


def programs(problem: MmFp4Problem, target: Target) -> list[Program]:
    """Both paths where there are two, since the gate may open after prewarm."""
    tilings = [tiling for native in {False, GATE.applies(target)} for tiling in all_tilings(problem, target, native)]
    widens = any(isinstance(tiling, Wgmma) for tiling in tilings)
    return [tiling.program(problem, target) for tiling in tilings] + [widen_program(problem, target)] * widens


def quantize_programs(problem: QuantizeProblem, target: Target) -> list[Program]:
    return [quantize_program(problem, target)]


def _sample(target: Target) -> list[Program]:
    problem = MmFp4Problem(5120, 17408)
    return [tiling.program(problem, target) for tiling in all_tilings(problem, target, native=True)]


GATE = Gate("mm_fp4", ("sm_120a", "sm_121a"), _sample)
