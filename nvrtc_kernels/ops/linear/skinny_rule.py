"""The skinny kernel's tiling: the candidate that gives the busiest SM the least to do."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ...jit.target import Target
from ...quant.formats import ceil_div
from .problem import LinearProblem
from .tilings import Skinny, blocks_per_sm, is_hopper

SKINNY_TOKENS = (8, 16, 32)


def skinny_tiling(problem: LinearProblem, target: Target, tokens: int) -> Skinny:
    """Every number of tokens gets the same split of K, and so the same bits."""
    warps, cluster = _split(replace(problem, batch_invariant=False), target)
    return best_skinny(problem, target, tokens, warps, cluster)


@lru_cache(maxsize=1024)
def _split(problem: LinearProblem, target: Target) -> tuple[int, int]:
    def cost(split: tuple[int, int]) -> float:
        return sum(skinny_cost(best_skinny(problem, target, tokens, *split), problem, target) for tokens in (8, 16))

    splits = [(warps, cluster) for warps in (4, 8, 16) for cluster in ((1, 2, 4) if is_hopper(target) else (1,))]
    return min(
        (split for split in splits if all(any(_tilings(problem, target, t, *split)) for t in SKINNY_TOKENS)), key=cost
    )


def best_skinny(problem: LinearProblem, target: Target, tokens: int, warps: int, cluster: int) -> Skinny:
    return min(
        _tilings(problem, target, tokens, warps, cluster), key=lambda tiling: skinny_cost(tiling, problem, target)
    )


def _tilings(problem: LinearProblem, target: Target, tokens: int, warps: int, cluster: int) -> Iterator[Skinny]:
    for tiles in range(1, min(10, problem.tiles) + 1):
        wanted = blocks_per_sm(ceil_div(problem.tiles, tiles) * cluster, cluster, target)
        for resident in range(min(wanted, 16 // warps), 0, -1):
            # Two stages keep memory busy. Only cp.async, which has one fewer in flight, can need a third.
            starved = (
                not is_hopper(target)
                and target.capability >= 80
                and resident * warps * tiles * problem.tile_bytes < 24_000
            )
            tiling = Skinny(tiles, tokens, warps, cluster, 2 + starved, resident, tokens > 16)
            if tiling.fits(problem, target):
                yield tiling
                break


def skinny_cost(tiling: Skinny, problem: LinearProblem, target: Target) -> float:
    """In units of one tile's share of an SM's time."""
    blocks = blocks_per_sm(ceil_div(problem.tiles, tiling.tiles) * tiling.cluster, tiling.cluster, target)
    steps = ceil_div(problem.chunks, tiling.warps * tiling.cluster)
    step = tiling.tiles + tiling.tokens / 24  # every step reads x, however few tiles share it
    reduction = tiling.tiles * tiling.tokens / 64
    stalls = 1 + 1 / (tiling.warps * tiling.resident)  # few warps hide latency badly
    start_and_end = ceil_div(blocks, tiling.resident) * (24 / tiling.resident + 24 * (tiling.cluster > 1))
    return blocks * tiling.warps * (steps * step + reduction) * stalls + start_and_end
