"""The candidates for a number of rows, and the rule that picks a layer's kernels among them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product, takewhile

from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.fp8 import wants_fp8
from ..gemm.problem import LinearProblem
from ..gemm.tiling import cheapest, cluster_sizes, no_room
from ..hardware import ctas_on_busiest_sm
from .tilings import LinearTiling, Skinny, Tiled
from .wgmma import Wgmma

SKINNY_TOKENS = (8, 16, 32)
# A layer's wide kernels are the best ones for these numbers of rows, each only if it beats the kernels before it
# by the factor given: the sizes in between get their own just to level a cliff. A call takes the cheapest kernel.
_PROBES = dict.fromkeys((4096, 1024, 512, 256, 128, 64), 1.03)
_PROBES |= dict.fromkeys((96, 192, 48, 384, 160, 80, 640, 288, 224), 1.07)
_MOST_WIDE_KERNELS = 12


def candidates(problem: LinearProblem, target: Target, bucket: int) -> Iterator[LinearTiling]:
    """Every tiling that is worth timing for this many rows. All of them fit."""
    if bucket in SKINNY_TOKENS:
        return _skinny_candidates(problem, target, bucket)
    return _wgmma_candidates(problem, target, bucket) if target.has.wgmma else _tiled_candidates(problem, target)


@lru_cache(maxsize=1024)
def skinny_kernels(problem: LinearProblem, target: Target) -> tuple[Skinny, ...]:
    """One for each of SKINNY_TOKENS. All have the same split of K, and so give a row the same bits."""
    layer = replace(problem, batch_invariant=False)
    by_split: dict[tuple[int, int], dict[int, list[Skinny]]] = {}
    for tokens in SKINNY_TOKENS:
        for tiling in _skinny_candidates(layer, target, tokens):
            by_split.setdefault((tiling.warps, tiling.cluster), {}).setdefault(tokens, []).append(tiling)
    families = [
        tuple(cheapest(options, layer, target, tokens) for tokens, options in by_tokens.items())
        for by_tokens in by_split.values()
        if len(by_tokens) == len(SKINNY_TOKENS)
    ]

    def cost(family: tuple[Skinny, ...]) -> float:
        few, more, most = (tiling.cost(layer, target, tiling.tokens) for tiling in family)
        return few + more + most / 2

    return min(families, key=cost)


@lru_cache(maxsize=1024)
def wide_kernels(problem: LinearProblem, target: Target) -> list[LinearTiling]:
    kernels: list[LinearTiling] = []
    for rows, gain in _PROBES.items():
        if problem.input_format and not wants_fp8(problem, rows):
            continue

        def cost(kernel: LinearTiling, rows: int = rows) -> float:
            return min(each.cost(problem, target, rows) for each in kernel.schedules())

        if (best := min(candidates(problem, target, rows), key=cost, default=None)) is None:
            raise no_room(target)
        if all(gain * cost(best) < cost(kernel) for kernel in kernels):
            kernels.append(best)
    return kernels[:_MOST_WIDE_KERNELS]


def _skinny_candidates(problem: LinearProblem, target: Target, tokens: int) -> Iterator[Skinny]:
    # More tiles share each read of x, but end the grid less evenly. With TMA, 8 tokens gain nothing past 8.
    most_tiles = min(8 if target.has.tma and tokens == 8 else 10, problem.tiles)
    # Two stages keep memory busy, and more delay the first. Without cp.async, registers hold one of the two.
    stages = 2 if target.has.cp_async else 1
    for warps, cluster, tiles in product((4, 8, 16), cluster_sizes(target), range(1, most_tiles + 1)):
        wanted = ctas_on_busiest_sm(ceil_div(problem.tiles, tiles) * cluster, cluster, target)
        for ctas_per_sm in range(min(wanted, 3, 16 // warps), 0, -1):
            tiling = Skinny(tiles, tokens, warps, cluster, stages, ctas_per_sm, tokens > 16)
            if tiling.fits(problem, target):
                yield tiling
                break


def _tiled_candidates(problem: LinearProblem, target: Target) -> Iterator[LinearTiling]:
    if not problem.input_format:
        yield skinny_kernels(problem, target)[-1]  # without clusters, only this one splits K
    depths = (3, 2) if target.has.cp_async else (2,)
    for tiles, tokens, most in ((2, 128, 2), (2, 64, 3), (1, 64, 4)):
        options = (Tiled(tiles, tokens, stages, ctas) for ctas in range(most, 0, -1) for stages in depths)
        yield from [tiling for tiling in options if tiling.fits(problem, target)][:1]


def _wgmma_candidates(problem: LinearProblem, target: Target, rows: int) -> Iterator[Wgmma]:
    for by_occupancy in _wgmma_options(problem, target):
        tiling = by_occupancy[0]
        if tiling.tokens < 2 * max(rows, 64) and (tiling.tokens > 48 or rows <= 48):
            wanted = ctas_on_busiest_sm(tiling.work_tiles(problem, rows), tiling.split_k, target)
            if tiling.warpgroups == 1 and tiling.tokens <= 128 and not problem.input_format:
                wanted = max(wanted, 2)  # room for the next launch to start in; after a quantiser, CTAs would crowd
            yield by_occupancy[:wanted][-1]


@lru_cache(maxsize=16)
def _wgmma_options(problem: LinearProblem, target: Target) -> list[list[Wgmma]]:
    """Each tile that fits, with one CTA per SM, two, and so on."""
    families: list[list[Wgmma]] = []
    for warpgroups, tokens in product((1, 2, 3, 4), (48, 64, 80, 96, 128, 160, 176, 192, 224, 256)):
        tile = Wgmma(warpgroups, tokens)
        if warpgroups <= 3:
            families += [[replace(tile, split_k=each, ctas_per_sm=i) for i in (1, 2)] for each in (1, 2, 3, 4, 6, 8)]
        # Sharing x saves power, which is what limits large calls.
        tile = replace(tile, persistent=True, multicast=warpgroups == 2 and tokens > 128 and target.sms > 1)
        families.append([tile])
        if problem.transposes and tokens % (64 * warpgroups) == 0:
            families += [[replace(tile, transposed_rows=each)] for each in (64, 128) if warpgroups <= 2]
    deepened = ([tiling.deepened(problem, target) for tiling in family] for family in families)
    options = (list(takewhile(lambda tiling: tiling.fits(problem, target), family)) for family in deepened)
    return [by_occupancy for by_occupancy in options if by_occupancy]
