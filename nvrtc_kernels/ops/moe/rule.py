"""Each GEMM's candidates for a size of group, the best first. The order follows timings of five models on an H200."""

from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.tiling import no_room
from .tilings import Gemm, MoeTiling, Skinny, Summing, Tiled, Wgmma

FEW_ROUTES = 8  # of one token, in most models


def skinny_candidates(gemm: Gemm, target: Target, tokens: int, groups: int) -> list[Skinny]:
    """The best has the largest work tiles of which this many groups make enough to keep every SM busy."""
    k_blocks, warps = gemm.layer.k_blocks, _split(gemm)
    options = [tiling for tiles in (4, 2, gemm.branches) if (tiling := _teams(gemm, target, tokens, tiles, warps))]
    if not options:
        raise no_room(target)
    most_teams = max(tiling.teams for tiling in options)
    good = [each for each in options if 2 * each.teams > most_teams and each.work_tiles(gemm, groups) >= target.sms]
    if tokens > 8 and not gemm.layer.batch_invariant:
        # Large work tiles share each read of x, and small teams have few partials to add. Both make a tile last long.
        large = _teams(gemm, target, tokens, 8, min(2, k_blocks))
        if large and large.teams >= 6 and 2 * large.work_tiles(gemm, groups) >= 3 * large.teams * target.sms:
            good.insert(0, large)
    return list(dict.fromkeys([*good, *options[1:], options[0]]))


def summing_candidates(gemm: Gemm, target: Target) -> list[Summing]:
    """The best gives each SM one CTA of a token. There may be none."""
    warps, sizes = _split(gemm), (ceil_div(gemm.branch_tiles, waves * target.sms) for waves in (1, 2))
    found = (Summing(tiles, warps, all_warps // warps) for tiles in sizes for all_warps in (16, 8) if tiles <= 4)
    return [tiling for tiling in dict.fromkeys(found) if tiling.fits(gemm, target)]


def _split(gemm: Gemm) -> int:
    """The warps of a team. The shape fixes it, which keeps a route's bits."""
    return 8 if gemm.layer.k_blocks >= 64 else min(4, gemm.layer.k_blocks)


def _teams(gemm: Gemm, target: Target, tokens: int, most_tiles: int, warps: int) -> Skinny | None:
    """As many teams as fit, with work tiles that cover the rows as evenly as they can."""
    tiles = ceil_div(gemm.branch_tiles, ceil_div(gemm.branch_tiles, most_tiles // gemm.branches))
    options = (Skinny(tiles, tokens, warps, teams) for teams in range(min(8, 16 // warps), 0, -1))
    return next((tiling for tiling in options if tiling.fits(gemm, target)), None)


def wide_tokens(up: Gemm, down: Gemm, target: Target) -> list[int]:
    """The sizes of group, which both GEMMs share. Promotion holds two sets of accumulators."""
    promotes = up.layer.promotion_k or down.layer.promotion_k
    if not target.has.wgmma:
        return [64] if promotes or up.layer.input_format or not target.has.cp_async else [64, 128]
    if up.layer.transposes or down.layer.transposes:
        return [128]
    return [64, 128] if promotes else [96, 192]


def wide_candidates(gemm: Gemm, target: Target, tokens: int) -> list[MoeTiling]:
    step = 64 if gemm.layer.transposes else 32 if gemm.layer.input_format else 16
    options: list[MoeTiling] = [Wgmma(warpgroups, tokens, step=step) for warpgroups in (4, 3, 2)]
    if not target.has.wgmma:
        depths = (3, 2) if target.has.cp_async else (2,)
        options = [Tiled(tokens, ctas_per_sm, stages) for ctas_per_sm in (3, 2, 1) for stages in depths]
    return [tiling for tiling in options if tiling.fits(gemm, target)]
