"""The kernels' parameters, and the registers, shared memory and time that follow from them.

A cost is the busiest SM's cycles. Only the constants of SM120's kernels were not fitted to timings on Hopper.
"""

from dataclasses import asdict, dataclass
from math import gcd
from typing import ClassVar

from ...jit.program import Program
from ...jit.structs import TENSOR_MAP
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.tiling import FRAGMENT_BYTES, Tiling, inbox_bytes, uncrowded
from ..hardware import ctas_on_busiest_sm, register_budget, shared_budget
from .problem import MmFp4Problem
from .programs import OPERANDS, common_params

_PART_BYTES = 2048  # a k-tile's codes of one tile, or its scales of one atom row
_ATOM_TILES = 8


class Fp4Tiling(Tiling[MmFp4Problem]):
    tiles: int  # of 16 rows of weights, per CTA

    def uses_tma(self, target: Target) -> bool:
        return True

    def grid(self, problem: MmFp4Problem, target: Target, size: int) -> int:
        return ceil_div(problem.tiles, self.tiles) * ceil_div(size, self.tokens)

    def _epilogue_bytes(self) -> int:
        return 128 * self.tiles + 4 * self.tokens

    def _program(
        self, name: str, problem: MmFp4Problem, target: Target, params: dict[str, object], threads: int, shared: int
    ) -> Program:
        return Program(
            name=name,
            label=f"{problem.dtype}-{problem.n}x{problem.k}-m{self.tokens}",
            template=f"mm_fp4/{type(self).__name__.lower()}.cu.j2",
            params=params | common_params(problem) | {"n": problem.n},
            target=target,
            arguments=(TENSOR_MAP, TENSOR_MAP) * self.uses_tma(target) + (OPERANDS,),
            threads=threads,
            shared_bytes=shared,
            pdl=self.uses_tma(target),
        )


@dataclass(frozen=True)
class Skinny(Fp4Tiling):
    """templates/mm_fp4/skinny.cu.j2"""

    tiles: int
    tokens: int
    warpgroups: int
    cluster: int
    stages: int
    ctas_per_sm: int
    native: bool = False  # SM120's block-scaled MMA, in place of 16-bit ones

    def uses_tma(self, target: Target) -> bool:
        return self.native or target.has.tma

    def atom_rows(self, problem: MmFp4Problem) -> int:
        """The most atom rows of scales that one CTA's rows lie in. The last CTA ends with the last tile."""
        firsts = (min(cta * self.tiles, problem.tiles - self.tiles) for cta in (*range(_ATOM_TILES), problem.tiles))
        return max(ceil_div(first % _ATOM_TILES + self.tiles, _ATOM_TILES) for first in firsts)

    def _shared_bytes(self, problem: MmFp4Problem) -> int:
        fragments = self.tiles * self.tokens // 8
        stage = (self.tiles + self.atom_rows(problem)) * _PART_BYTES + _round_up(192 * self.tokens)
        partials = 4 * self.warpgroups * fragments * FRAGMENT_BYTES
        rest = inbox_bytes(fragments, self.cluster) + self._epilogue_bytes() + 8 * self.warpgroups * self.stages + 16
        return _round_up(max(self.warpgroups * self.stages * stage, partials)) + _round_up(rest)

    def _registers(self, problem: MmFp4Problem, target: Target) -> int:
        registers = 36 + self.tiles * self.tokens // 2 + self.tiles + self.tokens * 9 // 8
        if not self.uses_tma(target):
            registers += 8 + (self.tiles if target.has.cp_async else 6 * (self.tiles + self.atom_rows(problem) + 3))
        return registers

    def fits(self, problem: MmFp4Problem, target: Target) -> bool:
        return (
            self.tiles <= problem.tiles
            and self._registers(problem, target) <= register_budget(4 * self.warpgroups * self.ctas_per_sm)
            and self._shared_bytes(problem) <= shared_budget(target, self.ctas_per_sm)
        )

    def program(self, problem: MmFp4Problem, target: Target) -> Program:
        params = asdict(self) | {"atom_rows": self.atom_rows(problem), "tma": self.uses_tma(target)}
        params |= {"bounded_waits": True} if self.native else {}
        name = "mm_fp4_native" if self.native else "mm_fp4_skinny"
        shared = uncrowded(self._shared_bytes(problem), target, self.ctas_per_sm)
        return self._program(name, problem, target, params, 128 * self.warpgroups, shared)

    def grid(self, problem: MmFp4Problem, target: Target, size: int) -> int:
        return super().grid(problem, target, size) * self.cluster

    def cost(self, problem: MmFp4Problem, target: Target, size: int) -> float:
        tiles, tokens, grid = self.tiles, self.tokens, self.grid(problem, target, size)
        ctas = ctas_on_busiest_sm(grid, self.cluster, target)
        waves, warpgroups = ceil_div(ctas, self.ctas_per_sm), self.warpgroups * self.ctas_per_sm
        k_tiles, steps = problem.k_tiles / self.cluster, ceil_div(problem.k_tiles, self.warpgroups * self.cluster)
        parts = tiles + (tiles + 8 - gcd(tiles, 8)) / 8  # a CTA reads whole atom rows of scales
        if self.native:
            # Device memory is the limit, so this only keeps clear of the others: an SM's reads from L2 at 16 bytes a
            # cycle, its MMAs, and one warpgroup's chain of steps.
            step = max(128 * parts + 12 * tokens, 2 * tiles * tokens)
            return ctas * self.warpgroups * steps * step + waves * (500 * steps + 3000 / self.ctas_per_sm)
        step = tiles * (43 + 3.2 * tokens) + 4 * tokens + 30  # the tiles share the tokens' decoding
        arithmetic = ctas * (k_tiles + self.warpgroups * steps) / 2 * step * (1 + 0.45 / warpgroups)
        reading = grid / target.sms * k_tiles * parts * 94
        ramp = tiles * (235 * warpgroups + 3 * self.warpgroups * tokens)  # the first stages, and the reduction
        latency = 290 * steps * waves + 4200 * (waves - 1) / self.ctas_per_sm + 1000 * (self.cluster > 1)
        return float((arithmetic**4 + reading**4) ** 0.25) + ramp + latency


@dataclass(frozen=True)
class Tiled(Fp4Tiling):
    """templates/mm_fp4/tiled.cu.j2, for SM120"""

    tiles, tokens = _ATOM_TILES, 128
    stages: ClassVar[int] = 2
    _STAGE_BYTES: ClassVar[int] = 2 * (_ATOM_TILES + 1) * _PART_BYTES

    def _shared_bytes(self) -> int:
        return self.stages * self._STAGE_BYTES + _round_up(16 * self.stages + self._epilogue_bytes())

    def fits(self, problem: MmFp4Problem, target: Target) -> bool:
        return self._shared_bytes() <= target.shared_bytes

    def program(self, problem: MmFp4Problem, target: Target) -> Program:
        return self._program("mm_fp4_tiled", problem, target, {"stages": self.stages}, 288, self._shared_bytes())

    def cost(self, problem: MmFp4Problem, target: Target, size: int) -> float:
        """Its reads from L2, at 16 bytes a cycle, take a little longer than its MMAs."""
        waves = ceil_div(self.grid(problem, target, size), target.sms)
        return waves * (problem.k_tiles * self._STAGE_BYTES / 16 + 5000)


@dataclass(frozen=True)
class Wgmma(Fp4Tiling):
    """templates/mm_fp4/wgmma.cu.j2, which runs after widen_program."""

    tokens: int
    tiles = _ATOM_TILES
    stages: ClassVar[int] = 5

    def _shared_bytes(self) -> int:
        return self.stages * (128 * self.tokens + 16) + 2 * (self.tiles + 1) * _PART_BYTES + self._epilogue_bytes()

    def fits(self, problem: MmFp4Problem, target: Target) -> bool:
        return target.has.wgmma and self._shared_bytes() <= target.shared_bytes

    def program(self, problem: MmFp4Problem, target: Target) -> Program:
        params: dict[str, object] = {"tokens": self.tokens, "stages": self.stages}
        shared = uncrowded(self._shared_bytes(), target, 1)
        return self._program("mm_fp4_wgmma", problem, target, params, 32 * self.tiles + 32, shared)

    def cost(self, problem: MmFp4Problem, target: Target, size: int) -> float:
        waves = ceil_div(self.grid(problem, target, size), target.sms)
        return 4000 + waves * (problem.k_tiles * (1320 + 9 * self.tokens) + 7000)


def _round_up(size: int) -> int:
    """To the alignment of a swizzled TMA tile."""
    return ceil_div(size, 1024) * 1024
