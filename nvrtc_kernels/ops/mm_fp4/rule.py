"""Which tiling a layer gets: the candidate with the lowest estimate of its time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ...jit.target import Target
from ...quant.formats import ceil_div
from ..linear.tilings import blocks_per_sm, is_hopper
from .problem import MmFp4Problem
from .tilings import Skinny, Tiling, Wgmma

TOKENS = (8, 16, 32)
_PREFILL_ROWS = 4096


@lru_cache(maxsize=1024)
def skinny_tilings(problem: MmFp4Problem, target: Target, native: bool) -> tuple[Skinny, ...]:
    """One for each of TOKENS. All have the same split of K, and so give a row the same bits."""
    families = []
    for split in splits(target):
        options = [list(candidates(problem, target, native, tokens, tokens, *split)) for tokens in TOKENS]
        if all(options):
            families.append(tuple(min(each, key=lambda t: cost(t, problem, target, t.tokens)) for each in options))
    weights = (1, 1, 0.25)
    return min(
        families, key=lambda f: sum(w * cost(t, problem, target, t.tokens) for w, t in zip(weights, f, strict=True))
    )


@lru_cache(maxsize=1024)
def wide_tilings(problem: MmFp4Problem, target: Target, native: bool) -> tuple[Tiling, ...]:
    """For so many rows that there is no need to split K beyond one team."""
    if is_hopper(target):
        return Wgmma(64), Wgmma(128), Wgmma(256)
    options = candidates(problem, target, native, TOKENS[-1], _PREFILL_ROWS, 1, 1)
    return (min(options, key=lambda tiling: cost(tiling, problem, target, _PREFILL_ROWS)),)


def splits(target: Target) -> list[tuple[int, int]]:
    """The ways to split K: among a block's teams, and among a cluster's blocks."""
    return [(teams, cluster) for teams in (1, 2, 3, 4) for cluster in ((1, 2, 4) if is_hopper(target) else (1,))]


def candidates(
    problem: MmFp4Problem, target: Target, native: bool, tokens: int, rows: int, teams: int, cluster: int
) -> Iterator[Skinny]:
    for tiles in (1, 2, 4, 8) if native else range(1, 11):
        tiling = Skinny(tiles, tokens, teams, cluster, 2, 1, native)
        wanted = blocks_per_sm(tiling.blocks(problem, rows), cluster, target)
        # cp.async refills a stage one step later than the copy engine does. On Turing, registers hold one stage.
        depths = (2,) if tiling.uses_copy_engine(target) or target.capability < 80 else (3, 2)
        options = (replace(tiling, stages=s, resident=r) for r in range(min(wanted, 4 // teams), 0, -1) for s in depths)
        yield from [option for option in options if option.fits(problem, target)][:1]


def cost(tiling: Tiling, problem: MmFp4Problem, target: Target, rows: int) -> float:
    """About the cycles of the busiest SM."""
    if isinstance(tiling, Wgmma):
        waves = ceil_div(tiling.blocks(problem, rows), target.sms)
        return 4000 + waves * (problem.spans * 16 * (tiling.tokens + 24) + 2000 + 24 * tiling.tokens)
    blocks = blocks_per_sm(tiling.blocks(problem, rows), tiling.cluster, target)
    waves, teams = ceil_div(blocks, tiling.resident), tiling.teams * tiling.resident
    steps = ceil_div(problem.spans, tiling.teams * tiling.cluster)
    if tiling.native:
        # Nothing here was measured. Memory is the limit, so this only keeps clear of the others: an SM's reads from L2,
        # which count the scales that neighbours share, its MMAs, and one team's chain of steps.
        reads = 2048 * (tiling.tiles + tiling.slabs(problem)) + 192 * tiling.tokens
        step = max(reads / 16, 2 * tiling.tiles * tiling.tokens)
        return blocks * tiling.teams * steps * step + waves * (500 * steps + 3000 / tiling.resident)
    step = tiling.tiles * (62 + tiling.tokens / 2) + 4 * tiling.tokens + 60
    return blocks * tiling.teams * steps * step * (1 + 0.8 / teams) + waves * (2000 + 800 * (tiling.cluster > 1))
