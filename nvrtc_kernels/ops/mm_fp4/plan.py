"""Problem and target -> kernels. Pure, so prewarm and serving cannot disagree."""

from dataclasses import replace

from ...jit.gate import Gate
from ...jit.program import Program
from ...jit.target import Target
from ..linear.plan import bucket_of
from ..linear.tilings import is_hopper
from .problem import MmFp4Problem, QuantizeProblem
from .rule import TOKENS, cost, skinny_tilings, wide_tiling
from .tiling import Tiling, sixteen_bits

QUANTIZE_THREADS = 256
_QUANTIZE_OPERANDS = "4Pq3i4x"  # templates/mm_fp4/quantize.cu.j2


def choose_tiling(problem: MmFp4Problem, target: Target, rows: int, native: bool) -> Tiling:
    bucket, layer = bucket_of(rows), replace(problem, batch_invariant=False)
    skinny = skinny_tilings(layer, target, native)
    if bucket <= TOKENS[-1] or problem.batch_invariant:
        return next((tiling for tiling in skinny if bucket <= tiling.tokens), skinny[-1])
    return min(skinny[-1], wide_tiling(layer, target, native), key=lambda tiling: cost(tiling, layer, target, bucket))


def all_tilings(problem: MmFp4Problem, target: Target, native: bool) -> list[Tiling]:
    """Every kernel of one path that any number of rows can ask for."""
    layer = replace(problem, batch_invariant=False)
    wide = [] if problem.batch_invariant else [wide_tiling(layer, target, native)]
    return list(dict.fromkeys([*skinny_tilings(layer, target, native), *wide]))


def programs(problem: MmFp4Problem, target: Target) -> list[Program]:
    """Both paths where there are two, since the gate may open after prewarm."""
    paths = (False, True) if GATE.applies(target) else (False,)
    return [tiling.program(problem, target) for native in paths for tiling in all_tilings(problem, target, native)]


def quantize_programs(problem: QuantizeProblem, target: Target) -> list[Program]:
    program = Program(
        name="fp4_quantize",
        label=f"{problem.dtype}-{problem.k}",
        template="mm_fp4/quantize.cu.j2",
        params={"k": problem.k, "threads": QUANTIZE_THREADS, "overlap": is_hopper(target)}
        | sixteen_bits(problem.dtype),
        target=target,
        arguments=(_QUANTIZE_OPERANDS,),
        threads=QUANTIZE_THREADS,
        overlap=is_hopper(target),
    )
    return [program]


def _sample(target: Target) -> list[Program]:
    problem = MmFp4Problem(5120, 17408)
    return [tiling.program(problem, target) for tiling in all_tilings(problem, target, native=True)]


GATE = Gate("mm_fp4", ("sm_120a", "sm_121a"), _sample)
