"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from ...errors import UnsupportedError
from ...jit.gate import Gate
from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..hardware import require_arithmetic
from .operands import MERGE_OPERANDS
from .problem import AttentionProblem, MergeProblem
from .tilings import Mma, Tcgen05, Tiling, Wgmma

_MERGE_THREADS = 256


@dataclass(frozen=True)
class Plan:
    decode: tuple[Mma, ...]  # by rising rows; they split the keys
    prefill: Tiling  # takes each tile whole
    unmasked_prefill: Tiling
    split_prefill: Tiling  # for a few tiles with many keys
    gated_prefill: Tcgen05 | None  # takes the place of prefill where GATE is open

    def tilings(self) -> list[Tiling]:
        every = *self.decode, self.prefill, self.unmasked_prefill, self.split_prefill, self.gated_prefill
        return [tiling for tiling in dict.fromkeys(every) if tiling]


@lru_cache(maxsize=1024)
def plan(problem: AttentionProblem, target: Target) -> Plan:
    require_arithmetic(problem.dtype, target)
    if target.has.wgmma and not problem.absorbed and problem.value_dim <= 256:
        prefill: Mma | Wgmma = _wgmma(problem, target, 128)
        # Longer blocks of keys spend less time between MMAs, but waste more at a mask's edge, and fit no page.
        unmasked: Tiling = _wgmma(problem, target, 128 if problem.page_size or problem.fp8_kv else 176)
    else:
        prefill = unmasked = _mma_prefill(problem, target)
    decode = tuple(_decode(problem, target, rows) for rows in (16, 32) if rows == 16 or rows < prefill.rows)
    return Plan(decode, prefill, unmasked, replace(prefill, split=True), _tcgen05(problem, target))


def choose_tiling(
    problem: AttentionProblem,
    target: Target,
    batch: int,
    queries: int,
    longest: int,
    keys: int,
    may_split: bool,
    masked: bool = True,
    is_admitted: Callable[[], bool] = lambda: False,
) -> Tiling:
    """For `queries` tokens in all, the `longest` sequence's count of them, and a guess at a sequence's keys.

    `is_admitted` is asked only about a call that the gated kernel would serve.
    """
    kernels = plan(problem, target)
    prefill = kernels.prefill if masked else kernels.unmasked_prefill
    if may_split:
        for tiling in kernels.decode:
            if longest * problem.heads_per_kv <= tiling.rows:
                return tiling
        tiles = problem.kv_heads * max(batch, ceil_div(queries * problem.heads_per_kv, prefill.rows))
        few_tiles = tiles < 2 * target.sms * prefill.ctas_per_sm
        if few_tiles and keys >= max(8 * longest, 1024):
            return kernels.split_prefill
    return kernels.gated_prefill if kernels.gated_prefill and is_admitted() else prefill


def _first_fit(options: list[Mma], problem: AttentionProblem, target: Target) -> Mma:
    """If every option is short of registers, the last that has room in shared memory, which is the smallest."""
    possible = [tiling for tiling in options if tiling.has_room(problem, target)]
    if possible:
        return next((tiling for tiling in possible if tiling.has_registers(problem, target)), possible[-1])
    dims = f"{problem.head_dim}/{problem.value_dim}"
    raise UnsupportedError(f"attention with head dims {dims} does not fit the shared memory of {target.arch}")


def _slices(problem: AttentionProblem, most_columns: int) -> int:
    """Among how many warps the head dims are cut, so that each one's accumulators fit its registers."""
    return 4 if problem.absorbed or problem.value_dim > 256 else 2 if problem.value_dim > most_columns else 1


def _decode(problem: AttentionProblem, target: Target, rows: int) -> Mma:
    slices = _slices(problem, 128)
    if not target.has.cp_async:  # a warp's share of a stage passes through its registers
        slices = max(slices, 4 if problem.key_bytes > 640 else 2 if problem.key_bytes > 320 else 1)
    key_warps = max(1, 4 // slices // (rows // 16))
    # Memory is fastest with about 64 KB in flight on an SM. Two CTAs hide each other's starts and ends, but with
    # the widest heads a second CTA's partial results cost more than that gains.
    options = [
        Mma(rows // 16, 1, key_warps // fewer, slices, keys // fewer, 2, ctas_per_sm, hold_q, split=True)
        for hold_q in (True, False)
        for fewer in (1, 2, 4)[: key_warps.bit_length()]
        for ctas_per_sm in ((1,) if slices == 4 else (2, 1))
        for keys in (64 * key_warps, 32 * key_warps, 16 * key_warps)
        if keys == 16 * key_warps or keys * problem.key_bytes * ctas_per_sm <= 80_000
    ]
    return _first_fit(options, problem, target)


def _mma_prefill(problem: AttentionProblem, target: Target) -> Mma:
    # Without cp.async, the copies in flight take registers that the accumulators would otherwise have.
    slices = _slices(problem, 256 if target.has.cp_async else 128)
    # Two tiles of rows per warp halve the reads of shared memory, which limit the MMAs.
    shapes = [(4, 2, 2), (8, 1, 1), (4, 1, 1)]
    if slices > 1:
        shapes = [(8 // slices, 2, 1), (8 // slices, 1, 1), (1, 1, 1)]
    options = [
        Mma(row_warps, row_tiles, 1, slices, keys, 2, ctas_per_sm, hold_q, guess=problem.value_dim <= 64)
        for row_warps, row_tiles, ctas_per_sm in shapes
        for keys in ((64, 48, 32) if row_tiles > 1 else (64, 48, 32, 16))
        for hold_q in (True, False)
    ]
    return _first_fit(options, problem, target)


def _wgmma(problem: AttentionProblem, target: Target, most_keys: int) -> Wgmma:
    warpgroups = 3 if problem.value_dim <= 64 and problem.head_dim <= 64 else 2
    options = (Wgmma(warpgroups, keys) for keys in (most_keys, 128, 112, 96, 80, 64))
    return next(tiling for tiling in options if tiling.fits(problem, target))


def _tcgen05(problem: AttentionProblem, target: Target) -> Tcgen05 | None:
    if not GATE.applies(target) or problem.ver != 4 or problem.absorbed:
        return None
    if problem.head_dim not in (64, 128, 192) or problem.value_dim not in (64, 128):
        return None
    # On SM100, exp2 for every score would take as long as the MMAs do. SM103 has twice its rate.
    options = (Tcgen05(keys, soft_exp=4 if target.arch == "sm_100a" else 0) for keys in (128, 96))
    return next((tiling for tiling in options if tiling.fits(problem, target)), None)


def _gated_sample(target: Target) -> list[Program]:
    layers = AttentionProblem(16, 16, 192, 128), AttentionProblem(8, 2, 64, 64, "fp16", page_size=16, softcap=True)
    return [tiling.variant(layer, target).program for layer in layers if (tiling := _tcgen05(layer, target))]


GATE = Gate("attention", ("sm_100a", "sm_103a"), _gated_sample)


def programs(problem: AttentionProblem, target: Target) -> list[Program]:
    variants = [tiling.variant(problem, target) for tiling in plan(problem, target).tilings()]
    return [program for variant in variants for program in (variant.program, variant.combine) if program]


def merge_programs(problem: MergeProblem, target: Target) -> list[Program]:
    require_arithmetic(problem.dtype, target)
    params = {"value_dim": problem.value_dim, "dtype": problem.dtype}
    label, arguments = f"{problem.dtype}-d{problem.value_dim}", (MERGE_OPERANDS,)
    return [Program("merge_state", label, "attention/merge.cu.j2", params, target, arguments, _MERGE_THREADS)]
