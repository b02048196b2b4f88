"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from bisect import bisect_left

from ...errors import UnsupportedError
from ...jit.program import Program
from ...jit.target import Target
from .problem import LinearProblem
from .skinny_rule import skinny_tiling
from .tilings import Tiling, Variant, is_hopper
from .wide_rule import portable_tiling, wgmma_tiling

MAX_ROWS = 2**24
# A call takes the kernel of the first bucket that holds its rows.
BUCKETS = (8, 16, 32, 64, 128, 256, 512, 1024, MAX_ROWS)


def bucket_of(rows: int) -> int:
    if rows > MAX_ROWS:
        raise ValueError(f"x has {rows} rows; the limit is {MAX_ROWS}")
    return BUCKETS[bisect_left(BUCKETS, rows)]


def choose_tiling(problem: LinearProblem, target: Target, bucket: int) -> Tiling:
    if problem.dtype == "bf16" and target.capability < 80:
        raise UnsupportedError(f"{target.arch} has no bf16 arithmetic; use fp16 (dtype=torch.float16, or --dtype fp16)")
    if bucket <= 16 or problem.batch_invariant:
        return skinny_tiling(problem, target, bucket)
    return (wgmma_tiling if is_hopper(target) else portable_tiling)(problem, target, bucket)


def plan(problem: LinearProblem, target: Target, bucket: int) -> Variant:
    return choose_tiling(problem, target, bucket).variant(problem, target)


def programs(problem: LinearProblem, target: Target) -> list[Program]:
    """Every kernel that any number of rows can ask for. Buckets may share one."""
    return [plan(problem, target, bucket).program for bucket in BUCKETS]
