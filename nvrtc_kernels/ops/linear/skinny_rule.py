from ...jit.target import Target
from .problem import LinearProblem
from .tilings import Skinny, is_hopper


def skinny_tiling(problem: LinearProblem, target: Target, bucket: int) -> Skinny:
    cluster = 2 if is_hopper(target) and problem.n < 8000 else 1
    return Skinny(3, min(bucket, 32), 4, cluster, 2 if target.capability < 80 else 3, 2, 3, bucket > 32)
