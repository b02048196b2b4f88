from ...jit.target import Target
from .problem import LinearProblem
from .tilings import Tiled, Wgmma


def wgmma_tiling(problem: LinearProblem, target: Target, bucket: int) -> Wgmma:
    if bucket <= 128:
        return Wgmma(2, 1, bucket, split=min(problem.chunks, 3))
    return Wgmma(2, 1, 128 if problem.format == "fp8_block" else 256, staged=True, pair=2 if bucket > 512 else 1)


def portable_tiling(problem: LinearProblem, target: Target, bucket: int) -> Tiled:
    return Tiled(4, 1, 2, 64, 2 if target.capability < 80 else 3, 1)
