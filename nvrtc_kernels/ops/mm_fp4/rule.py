"""The candidates for a number of rows, and the rule that picks a layer's kernels among them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from ...jit.target import Target
from ..gemm.tiling import cheapest, cluster_sizes
from ..hardware import ctas_on_busiest_sm
from .problem import MmFp4Problem
from .tilings import Fp4Tiling, Skinny, Tiled, Wgmma

TOKENS = (8, 16, 32)
_PREFILL_ROWS = 4096


@lru_cache(maxsize=1024)
def skinny_kernels(problem: MmFp4Problem, target: Target, native: bool) -> tuple[Skinny, ...]:
    """One for each of TOKENS. All have the same split of K, and so give a row the same bits."""
    families = []
    for split_k in product((1, 2, 3, 4), cluster_sizes(target)):
        options = {tokens: list(candidates(problem, target, native, tokens, *split_k)) for tokens in TOKENS}
        if all(options.values()):
            families.append(tuple(cheapest(each, problem, target, tokens) for tokens, each in options.items()))

    def cost(family: tuple[Skinny, ...]) -> float:
        few, more, most = (tiling.cost(problem, target, tiling.tokens) for tiling in family)
        return few + more + most / 4

    return min(families, key=cost)


@lru_cache(maxsize=1024)
def wide_kernels(problem: MmFp4Problem, target: Target, native: bool) -> tuple[Fp4Tiling, ...]:
    """For so many rows that there is no need to split K beyond one warpgroup."""
    if target.has.wgmma:
        return Wgmma(64), Wgmma(128)
    if native:
        return (Tiled(),)
    return (cheapest(candidates(problem, target, native, _PREFILL_ROWS, 1, 1), problem, target, _PREFILL_ROWS),)


def candidates(
    problem: MmFp4Problem, target: Target, native: bool, rows: int, warpgroups: int, cluster: int
) -> Iterator[Skinny]:
    """Those that split K among this many warpgroups of a CTA, and this many CTAs of a cluster."""
    # The native kernel has time to spare on each SM, so an even grid is not worth a CTA that straddles two atom rows.
    for tiles in (1, 2, 4, 8) if native else range(1, 13):
        tiling = Skinny(tiles, min(rows, TOKENS[-1]), warpgroups, cluster, 2, 1, native)
        wanted = min(ctas_on_busiest_sm(tiling.grid(problem, target, rows), cluster, target), 4 // warpgroups)
        # cp.async refills a stage one step later than TMA does. Without either, registers hold one stage.
        depths = (3, 2) if target.has.cp_async and not tiling.uses_tma(target) else (2,)
        options = (replace(tiling, stages=s, ctas_per_sm=ctas) for ctas in range(wanted, 0, -1) for s in depths)
        yield from [option for option in options if option.fits(problem, target)][:1]
