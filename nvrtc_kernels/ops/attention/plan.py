"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from ...errors import UnsupportedError
from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..linear.tilings import is_hopper
from .problem import AttentionProblem, MergeProblem
from .tilings import Mma, Tiling, Wgmma

_MERGE_THREADS = 256


@dataclass(frozen=True)
class Plan:
    decode: tuple[Mma, ...]  # by rising rows; they split the keys
    prefill: Tiling  # takes each tile whole
    split_prefill: Tiling  # for a few tiles with many keys

    def tilings(self) -> list[Tiling]:
        return list(dict.fromkeys([*self.decode, self.prefill, self.split_prefill]))


def _require_dtype(dtype: str, target: Target) -> None:
    if dtype == "bf16" and target.capability < 80:
        raise UnsupportedError(f"{target.arch} has no bf16 arithmetic; use fp16 (dtype=torch.float16, or --dtype fp16)")


@lru_cache(maxsize=1024)
def plan(problem: AttentionProblem, target: Target) -> Plan:
    _require_dtype(problem.dtype, target)
    if is_hopper(target) and not problem.absorbed and problem.value_dim <= 256:
        prefill: Tiling = _wgmma(problem, target)
    else:
        prefill = _mma_prefill(problem, target)
    decode = tuple(_decode(problem, target, rows) for rows in (16, 32) if rows == 16 or rows < prefill.rows)
    return Plan(decode, prefill, replace(prefill, split=True))


def choose_tiling(
    problem: AttentionProblem, target: Target, batch: int, queries: int, longest: int, keys: int, may_split: bool
) -> Tiling:
    """For `queries` tokens in all, the `longest` sequence's count of them, and a guess at a sequence's keys."""
    kernels = plan(problem, target)
    if not may_split:
        return kernels.prefill
    for tiling in kernels.decode:
        if longest * problem.group <= tiling.rows:
            return tiling
    prefill = kernels.prefill
    tiles = problem.kv_heads * max(batch, ceil_div(queries * problem.group, prefill.rows))
    few_tiles = tiles < 2 * target.sms * prefill.resident
    return kernels.split_prefill if few_tiles and keys >= max(8 * longest, 1024) else prefill


def _first_fit(options: Iterable[Mma], problem: AttentionProblem, target: Target) -> Mma:
    for tiling in options:
        if tiling.fits(problem, target):
            return tiling
    dims = f"{problem.head_dim}/{problem.value_dim}"
    raise UnsupportedError(f"attention with head dims {dims} does not fit the shared memory of {target.arch}")


def _slices(problem: AttentionProblem, most_columns: int) -> int:
    """Among how many warps the head dims are cut, so that each one's sums fit its registers."""
    return 4 if problem.absorbed or problem.value_dim > 256 else 2 if problem.value_dim > most_columns else 1


def _decode(problem: AttentionProblem, target: Target, rows: int) -> Mma:
    slices = _slices(problem, 128)
    key_warps = max(1, 4 // slices // (rows // 16))
    row_warps, row_tiles = (1, rows // 16) if slices == 4 else (rows // 16, 1)
    # A stage of about 32 KB makes its barrier cheap, and leaves room for enough stages to keep memory busy.
    keys = [16 * key_warps * n for n in (4, 2, 1) if n == 1 or 16 * key_warps * n * problem.key_bytes <= 37_000]
    depths = ((2, 2), (2, 1)) if target.capability < 80 else ((3, 2), (2, 2), (3, 1), (2, 1))
    options = [
        Mma(row_warps, row_tiles, key_warps // fewer, slices, count // fewer, stages, resident, hold_q, True)
        for hold_q in (True, False)
        for fewer in (1, 2, 4)[: key_warps.bit_length()]
        for stages, resident in depths
        for count in keys
    ]
    return _first_fit(options, problem, target)


def _mma_prefill(problem: AttentionProblem, target: Target) -> Mma:
    slices = _slices(problem, 256 if target.capability >= 80 else 128)
    # Two tiles of rows per warp halve the reads of shared memory, which limit the MMAs.
    shapes = [(4, 2, 2), (8, 1, 1), (4, 1, 1)] if slices == 1 else [(8 // slices, 2, 1), (8 // slices, 1, 1), (1, 1, 1)]
    options = [
        Mma(row_warps, row_tiles, 1, slices, keys, 2, resident, hold_q)
        for row_warps, row_tiles, resident in shapes
        for keys in ((64, 32) if row_warps * slices > 4 or row_tiles > 1 else (32, 16))
        for hold_q in (True, False)
    ]
    return _first_fit(options, problem, target)


def _wgmma(problem: AttentionProblem, target: Target) -> Wgmma:
    groups = 3 if problem.value_dim <= 64 and problem.head_dim <= 64 else 2
    options = (Wgmma(groups, keys, 2, hold_q) for keys in (128, 112, 96, 80, 64) for hold_q in (True, False))
    return next(tiling for tiling in options if tiling.fits(problem, target))


def programs(problem: AttentionProblem, target: Target) -> list[Program]:
    variants = [tiling.variant(problem, target) for tiling in plan(problem, target).tilings()]
    return [program for variant in variants for program in (variant.program, variant.combine) if program]


def merge_programs(problem: MergeProblem, target: Target) -> list[Program]:
    _require_dtype(problem.dtype, target)
    params = {"value_dim": problem.value_dim, "dtype": problem.dtype, "threads": _MERGE_THREADS}
    label, arguments = f"{problem.dtype}-d{problem.value_dim}", ("Pqq" * 5 + "Pqi4x",)
    return [Program("merge_state", label, "attention/merge.cu.j2", params, target, arguments, _MERGE_THREADS)]
