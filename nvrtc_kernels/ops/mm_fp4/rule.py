"""Which tilings a layer gets: the candidates with the lowest estimates of their time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from math import gcd

from ...jit.target import Target
from ...quant.formats import ceil_div
from ..hardware import blocks_per_sm, is_hopper
from .problem import MmFp4Problem
from .tilings import Skinny, Tiling, Wgmma

TOKENS = (8, 16, 32)
_PREFILL_ROWS = 4096


@lru_cache(maxsize=1024)
def skinny_tilings(problem: MmFp4Problem, target: Target, native: bool) -> tuple[Skinny, ...]:
    """One for each of TOKENS. All have the same split of K, and so give a row the same bits."""

    def time(tiling: Skinny) -> float:
        return cost(tiling, problem, target, tiling.tokens)

    families = []
    for split in splits(target):
        options = [list(candidates(problem, target, native, tokens, tokens, *split)) for tokens in TOKENS]
        if all(options):
            families.append(tuple(min(each, key=time) for each in options))
    return min(families, key=lambda family: time(family[0]) + time(family[1]) + time(family[2]) / 4)


@lru_cache(maxsize=1024)
def wide_tilings(problem: MmFp4Problem, target: Target, native: bool) -> tuple[Tiling, ...]:
    """For so many rows that there is no need to split K beyond one team."""
    if is_hopper(target):
        return Wgmma(64), Wgmma(128)
    options = candidates(problem, target, native, TOKENS[-1], _PREFILL_ROWS, 1, 1)
    return (min(options, key=partial(cost, problem=problem, target=target, rows=_PREFILL_ROWS)),)


def splits(target: Target) -> list[tuple[int, int]]:
    """The ways to split K: among a block's teams, and among a cluster's blocks."""
    return [(teams, cluster) for teams in (1, 2, 3, 4) for cluster in ((1, 2, 4) if is_hopper(target) else (1,))]


def candidates(
    problem: MmFp4Problem, target: Target, native: bool, tokens: int, rows: int, teams: int, cluster: int
) -> Iterator[Skinny]:
    # The native kernel has time to spare on each SM, so an even grid is not worth a block that straddles two slabs.
    for tiles in (1, 2, 4, 8) if native else range(1, 13):
        tiling = Skinny(tiles, tokens, teams, cluster, 2, 1, native)
        wanted = blocks_per_sm(tiling.blocks(problem, rows), cluster, target)
        # cp.async refills a stage one step later than the copy engine does. On Turing, registers hold one stage.
        depths = (2,) if tiling.uses_copy_engine(target) or target.capability < 80 else (3, 2)
        options = (replace(tiling, stages=s, resident=r) for r in range(min(wanted, 4 // teams), 0, -1) for s in depths)
        yield from [option for option in options if option.fits(problem, target)][:1]


def cost(tiling: Tiling, problem: MmFp4Problem, target: Target, rows: int) -> float:
    """The busiest SM's cycles. Only the native kernel's constants were not fitted to timings on Hopper."""
    grid = tiling.blocks(problem, rows)
    if isinstance(tiling, Wgmma):
        return 4000 + ceil_div(grid, target.sms) * (problem.spans * (1320 + 9 * tiling.tokens) + 7000)
    blocks = blocks_per_sm(grid, tiling.cluster, target)
    waves, teams = ceil_div(blocks, tiling.resident), tiling.teams * tiling.resident
    spans, steps = problem.spans / tiling.cluster, ceil_div(problem.spans, tiling.teams * tiling.cluster)
    parts = tiling.tiles + (tiling.tiles + 8 - gcd(tiling.tiles, 8)) / 8  # a block reads whole slabs of scales
    if tiling.native:
        # Device memory is the limit, so this only keeps clear of the others: an SM's reads from L2 at 16 bytes a cycle,
        # its MMAs, and one team's chain of steps.
        step = max(128 * parts + 12 * tiling.tokens, 2 * tiling.tiles * tiling.tokens)
        return blocks * tiling.teams * steps * step + waves * (500 * steps + 3000 / tiling.resident)
    step = tiling.tiles * (43 + 3.2 * tiling.tokens) + 4 * tiling.tokens + 30  # the tiles share the tokens' decoding
    arithmetic = blocks * (spans + tiling.teams * steps) / 2 * step * (1 + 0.45 / teams)
    reading = grid / target.sms * spans * parts * 94
    ramp = tiling.tiles * (235 * teams + 3 * tiling.teams * tiling.tokens)  # the first stages, and adding the sums
    latency = 290 * steps * waves + 4200 * (waves - 1) / tiling.resident + 1000 * (tiling.cluster > 1)
    return float((arithmetic**4 + reading**4) ** 0.25) + ramp + latency
