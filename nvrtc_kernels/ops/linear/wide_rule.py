"""The candidates for more than 32 rows, and estimates of their time. Only the estimates' order matters."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product, takewhile

from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.problem import LinearProblem
from ..hardware import blocks_per_sm, is_hopper
from .skinny_rule import skinny_tiling
from .tilings import Skinny, Tiled, Tiling, Wgmma


def wide_tilings(problem: LinearProblem, target: Target, rows: int) -> Iterator[Tiling]:
    if is_hopper(target):
        yield from _wgmma_tilings(problem, target, rows)
        return
    yield skinny_tiling(problem, target, 32)  # without clusters, only this one splits K
    for tiles, tokens, resident in ((2, 128, 2), (2, 64, 3), (1, 64, 4)):
        stages = 2 if target.capability < 80 else 3
        options = (Tiled(tiles, tokens, s, r) for r in range(resident, 0, -1) for s in range(stages, 1, -1))
        yield from [tiling for tiling in options if tiling.fits(problem, target)][:1]


def _wgmma_tilings(problem: LinearProblem, target: Target, rows: int) -> Iterator[Wgmma]:
    for by_residency in _wgmma_options(problem, target):
        tiling = by_residency[0]
        blocks = ceil_div(problem.tiles, tiling.tiles) * tiling.split * ceil_div(rows, tiling.tokens)
        wanted = blocks_per_sm(blocks, tiling.split, target)
        if tiling.groups == 1 and tiling.tokens <= 128:
            wanted = max(wanted, 2)  # room for the next launch to start in
        yield by_residency[:wanted][-1]


@lru_cache(maxsize=16)
def _wgmma_options(problem: LinearProblem, target: Target) -> list[list[Wgmma]]:
    """Each tile that fits, with one block per SM, two, and so on."""
    options = []
    for groups, tokens, split in product((1, 2, 3), (64, 96, 128, 144, 160, 176, 256), (1, 2, 3, 4, 6, 8)):
        families = [[Wgmma(groups, tokens, split, resident) for resident in range(1, 5)]]
        if split == 1 and tokens >= 128:
            families.append([Wgmma(groups, tokens, persistent=True)])
        options += [list(takewhile(lambda tiling: tiling.fits(problem, target), family)) for family in families]
    return [by_residency for by_residency in options if by_residency]


def wide_cost(tiling: Tiling, problem: LinearProblem, target: Target, rows: int) -> float:
    """About nanoseconds on Hopper, to whose timings the constants were fitted."""
    split = tiling.split if isinstance(tiling, Wgmma) else 1
    row_blocks = ceil_div(problem.tiles, tiling.tiles * (4 if isinstance(tiling, Tiled) else 1))
    blocks = blocks_per_sm(row_blocks * split * ceil_div(rows, tiling.tokens), split, target)
    resident, waves = min(blocks, tiling.resident), ceil_div(blocks, tiling.resident)
    if isinstance(tiling, Skinny):
        return blocks * problem.chunks * (22 * tiling.tiles + 45) + 1000 * waves
    if isinstance(tiling, Tiled):
        return problem.chunks * (blocks * (tiling.tiles * (1.9 * tiling.tokens + 30) + 60) + 110 * waves) + 1000 * waves
    groups, tokens = tiling.groups, tiling.tokens
    # A warpgroup's time per chunk: its MMAs or, for few tokens, its decoding; stalls; its share of loading x.
    per_chunk = max(tokens, 75) + 25 + 45 / (groups * resident) + 0.35 * tokens / groups
    if tiling.persistent:
        per_wave = 1.5 * groups * tokens
    else:
        per_wave = 1000 + groups * tokens * (6.8 if split > 1 else 4) + 320 * max(split - 2, 0)
    return blocks * groups * ceil_div(problem.chunks, split) * per_chunk + waves * per_wave + 1000 * tiling.persistent
