"""The kernels' parameters, and the registers and shared memory that follow from them."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import TILE_K, TILE_N, ceil_div, get_format
from ..gemm.problem import LinearProblem
from ..hardware import is_hopper, register_budget, shared_budget
from .problem import MoeProblem

_CHOICES = "Pii"  # templates/moe/groups.cu.j2
_FRAGMENT_BYTES = 512
_STAGING_BYTES = 8200  # per consumer warpgroup: its two boxes of outputs, and a barrier
_ROUTE_THREADS = 512
_SUM_THREADS = 128


@dataclass(frozen=True)
class Gemm:
    """One of a problem's two grouped GEMMs."""

    layer: LinearProblem
    role: str  # "down", or the activation that follows

    @property
    def runs(self) -> int:
        return 2 if self.role == "swiglu" else 1

    @property
    def run_tiles(self) -> int:
        return self.layer.n // (TILE_N * self.runs)


def gemms(problem: MoeProblem) -> tuple[Gemm, Gemm]:
    return Gemm(problem.up, problem.activation), Gemm(problem.down, "down")


@dataclass(frozen=True)
class Skinny:
    """templates/moe/skinny.cu.j2"""

    tiles: int  # of each run
    tokens: int
    warps: int  # of a team
    teams: int

    @property
    def step(self) -> int:
        return self.tokens

    def units(self, gemm: Gemm, groups: int) -> int:
        return groups * ceil_div(gemm.run_tiles, self.tiles)

    def _shared_bytes(self, gemm: Gemm, target: Target) -> int:
        per_tile = _ring_stages(target) * gemm.layer.tile_bytes + self.tokens // 8 * _FRAGMENT_BYTES
        return self.teams * self.warps * (gemm.runs * self.tiles * per_tile + 16)

    def fits(self, gemm: Gemm, target: Target) -> bool:
        layer, tiles = gemm.layer, gemm.runs * self.tiles
        registers = (
            48 + self.tokens * (tiles + 5) // 2 + 2 * gemm.runs * ceil_div(self.tiles, self.warps)
        )  # an estimate
        if layer.format == "fp8_block":
            registers += self.tokens + 4 * tiles
        if layer.format.startswith("mx") and layer.dtype == "fp16":
            registers += 4
        if layer.k % TILE_K:
            registers += 4
        if get_format(layer.format).bits == 8:
            registers += (2 if is_hopper(target) else 4) * tiles
        if not is_hopper(target):
            registers += 12
        if target.capability < 80:
            registers += 6 * gemm.runs * ceil_div(self.tiles * layer.tile_bytes, 512)
        if registers > register_budget(self.teams * self.warps):
            return False
        return self._shared_bytes(gemm, target) <= target.shared_bytes

    def blocks(self, gemm: Gemm, target: Target, groups: int) -> int:
        return min(self.units(gemm, groups), target.sms)

    def program(self, gemm: Gemm, target: Target) -> Program:
        params = asdict(self) | {"stages": _ring_stages(target), "floats": gemm.role == "down"}
        threads = 32 * self.warps * self.teams
        return _gemm_program("skinny", gemm, target, params, threads, self._shared_bytes(gemm, target))


def _ring_stages(target: Target) -> int:
    """Two keep memory busy, and more are slower. On Turing, registers hold one of the two."""
    return 1 if target.capability < 80 else 2


@dataclass(frozen=True)
class Tiled:
    """templates/moe/tiled.cu.j2"""

    tokens: int
    resident: int  # blocks per SM
    stages: int
    step: ClassVar[int] = 32

    def _shared_bytes(self, gemm: Gemm) -> int:
        return self.stages * (8 * gemm.layer.tile_bytes + 128 * self.tokens)

    def fits(self, gemm: Gemm, target: Target) -> bool:
        registers = 80 + self.tokens * 9 // 8 + 40 * (gemm.layer.format == "fp8_block")  # an estimate
        if target.capability < 80:
            registers += 6 * ceil_div(self._shared_bytes(gemm), 2048 * self.stages)
        if registers > register_budget(4 * self.resident):
            return False
        return self._shared_bytes(gemm) <= shared_budget(target, self.resident)

    def blocks(self, gemm: Gemm, target: Target, groups: int) -> int:
        return groups * ceil_div(gemm.layer.tiles, 8)

    def program(self, gemm: Gemm, target: Target) -> Program:
        return _gemm_program("tiled", gemm, target, asdict(self) | {"floats": False}, 128, self._shared_bytes(gemm))


@dataclass(frozen=True)
class Wgmma:
    """templates/moe/wgmma.cu.j2"""

    groups: int  # consumer warpgroups
    tokens: int
    most_stages: int = 8
    step: ClassVar[int] = 16  # between the widths of its MMAs

    def _stage_bytes(self, gemm: Gemm) -> int:
        return 128 * self.tokens + 4 * self.groups * gemm.layer.tile_bytes + 400  # with padding and barriers

    def _stages(self, gemm: Gemm, target: Target) -> int:
        room = target.shared_bytes - _STAGING_BYTES * self.groups
        return min(self.most_stages, room // self._stage_bytes(gemm))

    def _registers(self, gemm: Gemm) -> int:
        """Of a consumer thread: an estimate."""
        return 64 + self.tokens if gemm.layer.format == "fp8_block" else 48 + self.tokens // 2 + 4 * gemm.runs

    def _moved_registers(self, gemm: Gemm) -> int:
        """What a consumer thread grows to if it needs the producer's registers, else 0."""
        if self._registers(gemm) + 8 <= register_budget(4 * self.groups + 4):
            return 0
        return {2: 224, 3: 152, 4: 104}.get(self.groups, 0)

    def fits(self, gemm: Gemm, target: Target) -> bool:
        registers = self._moved_registers(gemm) or register_budget(4 * self.groups + 4)
        return self._registers(gemm) <= registers and self._stages(gemm, target) >= 3

    def blocks(self, gemm: Gemm, target: Target, groups: int) -> int:
        return min(groups * ceil_div(gemm.layer.tiles, 4 * self.groups), target.sms)

    def program(self, gemm: Gemm, target: Target) -> Program:
        stages, widths = self._stages(gemm, target), [*range(self.step, self.tokens + 1, self.step)]
        params: dict[str, Any] = {"stages": stages, "widths": widths, "step": self.step, "floats": False}
        params["registers"] = self._moved_registers(gemm)
        shared = stages * self._stage_bytes(gemm) + _STAGING_BYTES * self.groups
        return _gemm_program("wgmma", gemm, target, asdict(self) | params, 128 * self.groups + 128, shared)


Tiling = Skinny | Tiled | Wgmma


def _gemm_program(
    kernel: str, gemm: Gemm, target: Target, tiling: dict[str, Any], threads: int, shared_bytes: int
) -> Program:
    if is_hopper(target):  # an overlapped launch would put two blocks on the SMs that free up first
        shared_bytes = max(shared_bytes, shared_budget(target, 2) + 256)
    layer, format = gemm.layer, get_format(gemm.layer.format)
    weights = {"bits": format.bits, "group": format.group, "tile_bytes": format.tile_bytes, "role": gemm.role}
    label = f"{layer.format}-{layer.dtype}-{layer.n}x{layer.k}-{gemm.role}-m{tiling['tokens']}"
    return _program(kernel, label, target, asdict(layer) | weights | tiling, "PPPPPPiII4x", threads, shared_bytes)


def route_program(experts: int, target: Target) -> Program:
    threads = _ROUTE_THREADS if experts <= _ROUTE_THREADS else 2 * _ROUTE_THREADS
    each = ceil_div(experts, threads)
    return _program("route", f"e{each * threads}", target, {"each": each}, "PPiiii", threads, 12 * each * threads + 128)


def sum_blocks(problem: MoeProblem, tokens: int, floats: bool) -> int:
    return tokens * ceil_div(problem.hidden, _SUM_THREADS * (4 if floats else 8))


def sum_program(problem: MoeProblem, target: Target, floats: bool) -> Program:
    label = f"{'fp32' if floats else problem.dtype}-{problem.dtype}-{problem.hidden}"
    params = {"hidden": problem.hidden, "dtype": problem.dtype, "floats": floats}
    return _program("sum", label, target, params, "PPPPqi4x", _SUM_THREADS, 0)


def _program(
    kernel: str, label: str, target: Target, params: dict[str, Any], fields: str, threads: int, shared_bytes: int
) -> Program:
    return Program(
        name=f"moe_{kernel}",
        label=label,
        template=f"moe/{kernel}.cu.j2",
        params=params | {"hopper": is_hopper(target), "threads": threads, "shared_bytes": shared_bytes},
        target=target,
        arguments=(_CHOICES + fields,),
        threads=threads,
        shared_bytes=shared_bytes,
        pdl=is_hopper(target),
    )
