"""Each GEMM's tiling for a size of group. The choices follow timings of five models' experts on an H200."""

from ...jit.target import Target
from ...quant.formats import ceil_div
from ..hardware import is_hopper
from .tilings import Gemm, Skinny, Tiled, Wgmma

FEW_ROUTES = 8  # of one token, in most models


def skinny_tiling(gemm: Gemm, target: Target, tokens: int, groups: int) -> Skinny:
    """The largest units of which this many groups make enough to keep every SM busy."""
    chunks = gemm.layer.chunks
    if tokens > 8 and not gemm.layer.batch_invariant:
        # Large units share each read of x, and small teams have few sums to add. Both make a unit last long.
        large = _teams(gemm, target, tokens, 8, min(2, chunks))
        if large and large.teams >= 6 and 2 * large.units(gemm, groups) >= 3 * large.teams * target.sms:
            return large
    warps = 8 if chunks >= 64 else min(4, chunks)  # fixed by the shape, which keeps a route's bits
    options = [tiling for tiles in (4, 2, gemm.runs) if (tiling := _teams(gemm, target, tokens, tiles, warps))]
    most_teams = max(tiling.teams for tiling in options)
    good = (each for each in options if 2 * each.teams > most_teams and each.units(gemm, groups) >= target.sms)
    return next(good, options[min(1, len(options) - 1)])


def _teams(gemm: Gemm, target: Target, tokens: int, most_tiles: int, warps: int) -> Skinny | None:
    """As many teams as fit, with units that cover the rows as evenly as they can."""
    tiles = ceil_div(gemm.run_tiles, ceil_div(gemm.run_tiles, most_tiles // gemm.runs))
    options = (Skinny(tiles, tokens, warps, teams) for teams in range(min(8, 16 // warps), 0, -1))
    return next((tiling for tiling in options if tiling.fits(gemm, target)), None)


def wide_tokens(up: Gemm, down: Gemm, target: Target) -> list[int]:
    """The sizes of group, which both GEMMs share. Block FP8 holds two sets of sums."""
    blocked = "fp8_block" in (up.layer.format, down.layer.format)
    if is_hopper(target):
        return [64, 128] if blocked else [96, 192]
    return [64] if blocked or target.capability < 80 else [64, 128]


def wide_tiling(gemm: Gemm, target: Target, tokens: int) -> Tiled | Wgmma:
    options: list[Tiled | Wgmma] = [Wgmma(groups, tokens) for groups in (4, 3, 2)]
    if not is_hopper(target):
        stages = (2,) if target.capability < 80 else (3, 2)
        options = [Tiled(tokens, resident, count) for resident in (3, 2, 1) for count in stages]
    return next(tiling for tiling in options if tiling.fits(gemm, target))
