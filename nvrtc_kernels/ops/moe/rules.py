"""Each GEMM's tiling, for a given size of group."""

from ...jit.target import Target
from ..linear.tilings import is_hopper
from .tilings import Gemm, Skinny, Tiled, Wgmma


def skinny_tiling(gemm: Gemm, target: Target, tokens: int, *, few: bool = False) -> Skinny:
    """Every size of group gets the same split of K, and so the same bits."""
    warps, stages = min(4, gemm.layer.chunks), 1 if target.capability < 80 else 2
    options = [
        Skinny(tiles // gemm.runs, tokens, warps, teams, stages)
        for tiles in (4, 2, gemm.runs)
        for teams in (4, 3, 2, 1)
    ]
    return next(tiling for tiling in options if tiling.fits(gemm, target))


def wide_tokens(up: Gemm, down: Gemm, target: Target) -> list[int]:
    blocked = "fp8_block" in (up.layer.format, down.layer.format)
    if is_hopper(target):
        return [64, 128 if blocked else 192]
    return [64] if blocked or target.capability < 80 else [64, 128]


def wgmma_tiling(gemm: Gemm, target: Target, tokens: int) -> Wgmma:
    options = Wgmma(4, tokens), Wgmma(3, tokens), Wgmma(2, tokens)
    return next(tiling for tiling in options if tiling.fits(gemm, target))


def tiled_tiling(gemm: Gemm, target: Target, tokens: int) -> Tiled:
    stages = (2,) if target.capability < 80 else (3, 2)
    options = (Tiled(tokens, resident, count) for resident in (3, 2, 1) for count in stages)
    return next(tiling for tiling in options if tiling.fits(gemm, target))
