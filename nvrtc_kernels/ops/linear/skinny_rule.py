"""The skinny kernel's tiling: the candidate that gives the busiest SM the least to do."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ...jit.target import Target
from ...quant.formats import ceil_div, get_format
from ..gemm.problem import LinearProblem
from ..hardware import blocks_per_sm, is_hopper
from .tilings import Skinny

SKINNY_TOKENS = (8, 16, 32)


def skinny_tiling(problem: LinearProblem, target: Target, tokens: int) -> Skinny:
    """Every number of tokens gets the same split of K, and so the same bits."""
    warps, cluster = _split(replace(problem, batch_invariant=False), target)
    return _best(problem, target, tokens, warps, cluster)


@lru_cache(maxsize=1024)
def _split(problem: LinearProblem, target: Target) -> tuple[int, int]:
    def cost(split: tuple[int, int]) -> float:
        costs = [skinny_cost(_best(problem, target, tokens, *split), problem, target) for tokens in SKINNY_TOKENS]
        return costs[0] + costs[1] + costs[2] / 2

    def serves_all(split: tuple[int, int]) -> bool:
        return all(any(skinny_tilings(problem, target, tokens, *split)) for tokens in SKINNY_TOKENS)

    return min(filter(serves_all, splits(target)), key=cost)


def splits(target: Target) -> list[tuple[int, int]]:
    """The ways to split K: among a block's warps, and among a cluster's blocks."""
    return [(warps, cluster) for warps in (4, 8, 16) for cluster in ((1, 2, 4) if is_hopper(target) else (1,))]


def _best(problem: LinearProblem, target: Target, tokens: int, warps: int, cluster: int) -> Skinny:
    return min(
        skinny_tilings(problem, target, tokens, warps, cluster), key=lambda tiling: skinny_cost(tiling, problem, target)
    )


def skinny_tilings(problem: LinearProblem, target: Target, tokens: int, warps: int, cluster: int) -> Iterator[Skinny]:
    # More tiles share each read of x, but end the grid less evenly. On Hopper, 8 tokens gain nothing past 8.
    most_tiles = 8 if is_hopper(target) and tokens == 8 else 10
    for tiles in range(1, min(most_tiles, problem.tiles) + 1):
        wanted = blocks_per_sm(ceil_div(problem.tiles, tiles) * cluster, cluster, target)
        for resident in range(min(wanted, 3, 16 // warps), 0, -1):
            # Two stages keep memory busy, and more delay the first. On Turing, registers hold one of the two.
            tiling = Skinny(tiles, tokens, warps, cluster, 1 if target.capability < 80 else 2, resident, tokens > 16)
            if tiling.fits(problem, target):
                yield tiling
                break


def skinny_cost(tiling: Skinny, problem: LinearProblem, target: Target) -> float:
    """In units of one tile's share of an SM's time. The constants were fitted to timings on Hopper."""
    blocks = blocks_per_sm(tiling.row_blocks(problem, target) * tiling.cluster, tiling.cluster, target)
    waves, warps = ceil_div(blocks, tiling.resident), tiling.warps * tiling.resident
    steps = ceil_div(problem.chunks, tiling.warps * tiling.cluster)
    turns = (blocks + waves * tiling.resident) / 2  # a last wave of fewer blocks is only somewhat shorter
    step = tiling.tiles + tiling.tokens / (48 if is_hopper(target) else 14)  # x costs the same however few tiles use it
    stalls = (0.5 if get_format(problem.format).bits == 4 else 0.2) / warps  # few warps overlap their decoding badly
    streaming = turns * tiling.warps * steps * step * (1 + stalls)
    ramp = 2.5 * warps * tiling.tiles  # the first stages arrive before any arithmetic, and the last after all loads
    latency = 10 * steps + 12 / tiling.resident + 48 * (tiling.cluster > 1)
    changeover = 66 / tiling.resident  # between waves, which other blocks on the SM partly hide
    return streaming + ramp + waves * latency + (waves - 1) * changeover
