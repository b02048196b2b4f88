"""Each kind of call's candidates, the best first. The order follows timings on Hopper."""

from itertools import product

from ...errors import UnsupportedError
from ...jit.target import Target
from .problem import AttentionProblem
from .tilings import Latent, Mma, Wgmma


def decode_candidates(problem: AttentionProblem, target: Target, rows: int) -> list[Mma]:
    slices = _slices(problem, 128)
    if not target.has.cp_async:  # a warp's share of a stage passes through its registers
        slices = max(slices, 4 if problem.key_bytes > 640 else 2 if problem.key_bytes > 320 else 1)
    key_warps = max(1, 4 // slices // (rows // 16))
    # Memory is fastest with about 64 KB in flight on an SM. Two CTAs hide each other's starts and ends, but with
    # the widest heads a second CTA's partial results cost more than that gains.
    options = [
        Mma(rows // 16, 1, key_warps // fewer, slices, keys // fewer, 2, ctas_per_sm, hold_q, split=True, stream=True)
        for hold_q in (True, False)
        for fewer in (1, 2, 4)[: key_warps.bit_length()]
        for ctas_per_sm in ((1,) if slices == 4 else (2, 1))
        for keys in (64 * key_warps, 32 * key_warps, 16 * key_warps)
        if keys == 16 * key_warps or keys * problem.key_bytes * ctas_per_sm <= 80_000
    ]
    # The loader keeps one swizzle for all its passes, so a pass must cover eight keys. That takes two warps.
    return _fitting([tiling for tiling in options if tiling.warps > 1], problem, target)


def prefill_candidates(
    problem: AttentionProblem, target: Target, masked: bool
) -> list[Mma] | list[Wgmma] | list[Latent]:
    if latent := [tiling for tiling in (Latent(64), Latent(32, 4)) if tiling.fits(problem, target)]:
        return latent
    if target.has.wgmma and not problem.is_wide:
        return _wgmma_prefill(problem, target, masked)
    # Without cp.async, the copies in flight take registers that the accumulators would otherwise have.
    slices = _slices(problem, 256 if target.has.cp_async else 128)
    # Two tiles of rows per warp halve the reads of shared memory, which limit the MMAs.
    shapes = [(4, 2, 1, 2), (8, 1, 1, 1), (4, 1, 1, 1)]
    if slices > 1:
        shapes = [(8 // slices, 2, slices, 1), (8 // slices, 1, slices, 1), (1, 1, slices, 1)]
    if problem.absorbed and target.has.cp_async:  # every slice repeats the softmax, so two are better where they fit
        shapes.insert(0, (4, 1, 2, 1))
    if problem.sparse:  # a tile has one token
        shapes = [shape for shape in shapes if 16 * shape[0] * shape[1] < 2 * max(problem.heads_per_kv, 16)]
    options = [
        Mma(row_warps, row_tiles, 1, slices, keys, 2, ctas_per_sm, hold_q, guess=problem.value_dim <= 64)
        for row_warps, row_tiles, slices, ctas_per_sm in shapes
        for keys in (
            (64, 48, 32) if row_tiles > 1 or ((row_warps, slices) == (4, 2) and problem.absorbed) else (64, 48, 32, 16)
        )
        for hold_q in (True, False)
    ]
    return _fitting(options, problem, target)


def _wgmma_prefill(problem: AttentionProblem, target: Target, masked: bool) -> list[Wgmma]:
    # Longer blocks of keys spend less time between MMAs, but waste more at a mask's edge, and fit no page.
    longest = () if masked or problem.page_size or problem.fp8_kv else (176,)
    counts = (3, 2) if problem.value_dim <= 64 and problem.head_dim <= 64 and not problem.fp8_kv else (2,)
    depths = (3, 2) if problem.fp8_kv else (2,)  # a stage is widened after it lands
    options = (Wgmma(*shape) for shape in product(counts, (*longest, 128, 112, 96, 80, 64), depths))
    if fitting := [tiling for tiling in options if tiling.fits(problem, target)]:
        return fitting
    raise _no_room(problem, target)


def _fitting(options: list[Mma], problem: AttentionProblem, target: Target) -> list[Mma]:
    """If every option is short of registers, the last that has room in shared memory, which is the smallest."""
    if not (possible := [tiling for tiling in options if tiling.has_room(problem, target)]):
        raise _no_room(problem, target)
    return [tiling for tiling in possible if tiling.has_registers(problem, target)] or possible[-1:]


def _no_room(problem: AttentionProblem, target: Target) -> UnsupportedError:
    dims = f"{problem.head_dim}/{problem.value_dim}"
    return UnsupportedError(f"attention with head dims {dims} does not fit the shared memory of {target.arch}")


def _slices(problem: AttentionProblem, most_columns: int) -> int:
    """Among how many warps the head dims are cut, so that each one's accumulators fit its registers."""
    return 4 if problem.is_wide else 2 if problem.value_dim > most_columns else 1
