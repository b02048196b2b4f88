"""The grouped GEMMs' parameters, and the registers and shared memory that follow from them."""

from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import TILE_K, TILE_N, ceil_div
from ..gemm.problem import LinearProblem
from ..gemm.tiling import FRAGMENT_BYTES, Tiling, tiled_stage_bytes, uncrowded
from ..hardware import register_budget, shared_budget
from .problem import MoeProblem, rows_per_output
from .programs import GEMM_OPERANDS, SUM, moe_program

_OUTPUT_BYTES = 8200  # per consumer warpgroup: its two buffers of outputs, and an mbarrier


@dataclass(frozen=True)
class Gemm:
    """One of a problem's two grouped GEMMs."""

    layer: LinearProblem
    role: str  # "down", or the activation that follows
    feeds_stage_scales: bool = False  # whether the next GEMM wants its outputs in FP8, with a scale for each stage
    has_bias: bool = False
    limit: float | None = None

    @property
    def branches(self) -> int:
        """A gated weight has two: the gate's rows, and then up's."""
        return 1 if self.role == "down" else rows_per_output(self.role)

    @property
    def term_registers(self) -> int:
        """What the epilogue keeps for a thread's two rows of a tile."""
        return 6 if self.has_bias else 2

    @property
    def branch_tiles(self) -> int:
        return self.layer.n // (TILE_N * self.branches)


def gemms(problem: MoeProblem) -> tuple[Gemm, Gemm]:
    up = Gemm(problem.up, problem.activation, problem.down.has_stage_scales, problem.has_bias, problem.limit)
    return up, Gemm(problem.down, "down", has_bias=problem.has_bias)


class MoeTiling(Tiling[Gemm]):
    @property
    def step(self) -> int:
        """An expert with several groups gets them in multiples of this many routes."""
        return self.tokens

    def quantizes(self, gemm: Gemm) -> bool:
        """Whether its epilogue does the next GEMM's quantiser's work."""
        return False

    def _program(self, gemm: Gemm, target: Target, params: dict[str, object], threads: int, shared: int) -> Program:
        layer = gemm.layer
        label = f"{layer.label}-{gemm.role}-m{self.tokens}"
        epilogue = {"role": gemm.role, "has_bias": gemm.has_bias, "limit": float(gemm.limit or 0), "floats": False}
        params = layer.template_params() | epilogue | params
        kernel = type(self).__name__.lower()
        return moe_program(kernel, label, target, params, GEMM_OPERANDS, threads, uncrowded(shared, target, 1))


@dataclass(frozen=True)
class Skinny(MoeTiling):
    """templates/moe/skinny.cu.j2"""

    tiles: int  # of each branch
    tokens: int
    warps: int  # of a team
    teams: int

    def work_tiles(self, gemm: Gemm, groups: int) -> int:
        return groups * ceil_div(gemm.branch_tiles, self.tiles)

    def _shared_bytes(self, gemm: Gemm, target: Target) -> int:
        per_tile = _ring_stages(target) * gemm.layer.spec.stage_bytes + self.tokens // 8 * FRAGMENT_BYTES
        return self.teams * self.warps * (gemm.branches * self.tiles * per_tile + 16)

    def fits(self, problem: Gemm, target: Target) -> bool:
        layer, format, tiles = problem.layer, problem.layer.spec, problem.branches * self.tiles
        registers = 48 + format.registers + self.tokens * (tiles + 5) // 2
        registers += problem.term_registers * problem.branches * ceil_div(self.tiles, self.warps)
        registers += format.promotions * self.tokens
        if format.has_block_scales:
            registers += 4 * tiles
        if layer.dtype == "fp16":
            registers += format.fp16_registers
        if layer.k % TILE_K:
            registers += 4
        if format.bits == 8:
            registers += (2 if target.has.tma else 4) * tiles
        if not target.has.tma:
            registers += 12
        if not target.has.cp_async:
            registers += 6 * problem.branches * format.copies(self.tiles, 32) + format.tile_registers * tiles
        if registers > register_budget(self.teams * self.warps):
            return False
        return self._shared_bytes(problem, target) <= target.shared_bytes

    def program(self, problem: Gemm, target: Target) -> Program:
        params = asdict(self) | {"stages": _ring_stages(target), "floats": problem.role == "down"}
        threads = 32 * self.warps * self.teams
        return self._program(problem, target, params, threads, self._shared_bytes(problem, target))

    def grid(self, problem: Gemm, target: Target, size: int) -> int:
        return min(self.work_tiles(problem, size), target.sms)


@dataclass(frozen=True)
class Summing(MoeTiling):
    """templates/moe/summing.cu.j2, whose `size` is the tokens."""

    tiles: int
    warps: int  # of a team
    teams: int
    tokens: ClassVar[int] = 1  # type: ignore[misc]
    slots: ClassVar[int] = 16

    def _shared_bytes(self, gemm: Gemm, target: Target) -> int:
        ring = self.teams * self.warps * _ring_stages(target) * (self.tiles * gemm.layer.spec.stage_bytes + 8)
        return ring + self.slots * self.tiles * 64 * (self.warps + 1)

    def fits(self, problem: Gemm, target: Target) -> bool:
        format = problem.layer.spec
        registers = 72 + format.registers + 8 * format.promotions + (4 + 4 * format.has_block_scales) * self.tiles
        if not target.has.tma:
            registers += (format.tile_registers + 4 * (format.bits == 8)) * self.tiles
        if not target.has.cp_async:
            registers += 12 + 6 * format.copies(self.tiles, 32)
        return (
            registers <= register_budget(self.teams * self.warps)
            and self._shared_bytes(problem, target) <= target.shared_bytes
        )

    def program(self, problem: Gemm, target: Target) -> Program:
        params = asdict(self) | {"tokens": self.tokens, "slots": self.slots, "stages": _ring_stages(target)}
        program = self._program(
            problem, target, params, 32 * self.warps * self.teams, self._shared_bytes(problem, target)
        )
        return replace(program, arguments=(GEMM_OPERANDS, SUM))

    def grid(self, problem: Gemm, target: Target, size: int) -> int:
        return size * ceil_div(problem.branch_tiles, self.tiles)


def _ring_stages(target: Target) -> int:
    """Two keep memory busy, and more are slower. Without cp.async, registers hold one of the two."""
    return 2 if target.has.cp_async else 1


@dataclass(frozen=True)
class Tiled(MoeTiling):
    """templates/moe/tiled.cu.j2"""

    tokens: int
    ctas_per_sm: int
    stages: int
    step: ClassVar[int] = 32

    def _shared_bytes(self, gemm: Gemm) -> int:
        return self.stages * tiled_stage_bytes(gemm.layer, 8, self.tokens)

    def fits(self, problem: Gemm, target: Target) -> bool:
        format = problem.layer.spec
        registers = 80 + format.registers + self.tokens * 9 // 8 + (40 if problem.layer.promotion_k else 0)
        if problem.layer.input_format:
            registers += 24 if problem.layer.promotion_k else 64
        if not target.has.cp_async:
            registers += 6 * (format.copies(8, 128) + self.tokens // 16)
        if registers > register_budget(4 * self.ctas_per_sm):
            return False
        return self._shared_bytes(problem) <= shared_budget(target, self.ctas_per_sm)

    def program(self, problem: Gemm, target: Target) -> Program:
        shared = self._shared_bytes(problem)
        return replace(self._program(problem, target, asdict(self), 128, shared), shared_bytes=shared, pdl=False)

    def grid(self, problem: Gemm, target: Target, size: int) -> int:
        return size * ceil_div(problem.layer.tiles, 8)


@dataclass(frozen=True)
class Wgmma(MoeTiling):
    """templates/moe/wgmma.cu.j2"""

    warpgroups: int  # consumers
    tokens: int
    most_stages: int = 8
    step: int = 16  # between the widths of its MMAs

    @staticmethod
    def _is_transposed(gemm: Gemm) -> bool:
        """Whether routes are wgmma's A operand. A warpgroup then takes 64 of them, and 256 rows."""
        return gemm.layer.transposes

    def quantizes(self, gemm: Gemm) -> bool:
        return self._is_transposed(gemm) and gemm.feeds_stage_scales

    def _tiles(self, gemm: Gemm) -> int:
        return 16 if self._is_transposed(gemm) else 4 * self.warpgroups

    @staticmethod
    def _depth(gemm: Gemm) -> int:
        """The k-blocks of a stage."""
        return 2 if gemm.layer.input_format or gemm.layer.spec.has_block_scales else 1

    def _stage_bytes(self, gemm: Gemm) -> int:
        """With scales, padding and mbarriers."""
        layer, depth = gemm.layer, self._depth(gemm)
        x = 132 * self.tokens if layer.input_format else 128 * self.tokens * depth
        return x + depth * (self._tiles(gemm) * layer.spec.stage_bytes + 400)

    def _fixed_bytes(self) -> int:
        return _OUTPUT_BYTES * self.warpgroups + 4 * self.tokens

    def _stages(self, gemm: Gemm, target: Target) -> int:
        return min(self.most_stages, (target.shared_bytes - self._fixed_bytes()) // self._stage_bytes(gemm))

    def _registers(self, gemm: Gemm) -> int:
        """Of a consumer thread."""
        if self._is_transposed(gemm):
            return 232
        if gemm.layer.promotion_k:
            return 70 + self.tokens + 16 * gemm.layer.has_stage_scales + gemm.term_registers
        if gemm.layer.input_format:
            return 70 + self.tokens * 3 // 4 + gemm.term_registers
        return 46 + self.tokens // 2 + 4 * gemm.branches + gemm.term_registers

    def _moved_registers(self, gemm: Gemm) -> int:
        """What a consumer thread grows to if it needs the producer's registers, else 0."""
        if self._registers(gemm) + 8 <= register_budget(4 * self.warpgroups + 4):
            return 0
        return {2: 232 if self._is_transposed(gemm) else 224, 3: 152, 4: 104}.get(self.warpgroups, 0)

    def fits(self, problem: Gemm, target: Target) -> bool:
        registers = self._moved_registers(problem) or register_budget(4 * self.warpgroups + 4)
        return self._registers(problem) <= registers and self._stages(problem, target) >= 3

    def program(self, problem: Gemm, target: Target) -> Program:
        stages, widths = self._stages(problem, target), [*range(self.step, self.tokens + 1, self.step)]
        params = asdict(self) | {"stages": stages, "widths": widths, "registers": self._moved_registers(problem)}
        params |= {"tiles": self._tiles(problem), "depth": self._depth(problem)}
        params |= {"transposed": self._is_transposed(problem), "quantizes": self.quantizes(problem)}
        shared = stages * self._stage_bytes(problem) + self._fixed_bytes()
        return self._program(problem, target, params, 128 * self.warpgroups + 128, shared)

    def grid(self, problem: Gemm, target: Target, size: int) -> int:
        return min(size * ceil_div(problem.layer.tiles, self._tiles(problem)), target.sms)
