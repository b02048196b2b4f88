"""The three linear kernels' parameters, and the registers and shared memory that follow from them."""

from dataclasses import asdict, dataclass
from typing import Any

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div, get_format
from ..gemm.problem import LinearProblem
from ..hardware import blocks_per_sm, is_hopper, register_budget, shared_budget

_OPERANDS = "PPPPPPqqi4x"  # templates/linear/operands.cu.j2
_TENSOR_MAP = "128s"
_FRAGMENT_BYTES = 512
_EPILOGUE_BYTES = 160  # per tile


@dataclass(frozen=True)
class Variant:
    """One kernel of a layer, with the size of its grid."""

    program: Program
    tokens: int  # per block
    width: int  # blocks per block of tokens
    most_blocks: int = 2**31 - 1  # a persistent kernel loops over the rest
    x_box: int = 0  # the most rows in a box of the tensor maps that the kernel takes
    y_box: int = 0

    def blocks(self, rows: int) -> int:
        return min(-(-rows // self.tokens) * self.width, self.most_blocks)


@dataclass(frozen=True)
class Skinny:
    """templates/linear/skinny.cu.j2"""

    tiles: int
    tokens: int
    warps: int
    cluster: int
    stages: int
    resident: int  # blocks per SM
    many_token_blocks: bool = False

    def row_blocks(self, problem: LinearProblem, target: Target) -> int:
        """Enough for `tiles` each; or more, some of one tile fewer, if that relieves the busiest SM."""
        fewest = ceil_div(problem.tiles, self.tiles)
        per_sm = blocks_per_sm(fewest * self.cluster, self.cluster, target)
        relieves = ceil_div(problem.tiles * self.cluster, target.sms) < per_sm * self.tiles
        if not relieves or self.cluster > 2 or self.tiles == 1 or not 1 < per_sm <= self.resident:
            return fewest
        return max(fewest, min(per_sm * target.sms // self.cluster, problem.tiles // (self.tiles - 1)))

    def _looks_ahead(self, target: Target) -> bool:
        """Whether registers hold two steps of x."""
        return not self._boxes(target) and self.tokens * self.warps < 512

    def _boxes(self, target: Target) -> bool:
        """Whether the copy engine brings x through the ring. For up to 8 tokens, plain loads are faster."""
        return is_hopper(target) and self.tokens > 8

    def shared_bytes(self, problem: LinearProblem, target: Target) -> int:
        fragments = self.tiles * self.tokens // 8
        rings = self.warps * self.stages * (self.tiles * problem.tile_bytes + 128 * self.tokens * self._boxes(target))
        sums = self.warps * fragments * _FRAGMENT_BYTES + self.tiles * _EPILOGUE_BYTES
        inbox = ceil_div(fragments, self.cluster) * self.cluster * _FRAGMENT_BYTES if self.cluster > 1 else 0
        return max(rings, sums) + inbox + 8 * self.warps * self.stages + 32

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        registers = 44 + self.tokens * (self.tiles + (5 if self._looks_ahead(target) else 2)) // 2  # an estimate
        if problem.format == "fp8_block":
            registers += self.tokens + 6 * self.tiles
        if not is_hopper(target) and get_format(problem.format).bits == 8:
            registers += 4 * self.tiles
        if target.capability < 80:
            registers += 12 + 6 * ceil_div(self.tiles * problem.tile_bytes, 512)
        if registers > register_budget(self.resident * self.warps):
            return False
        return self.shared_bytes(problem, target) <= shared_budget(target, self.resident)

    def variant(self, problem: LinearProblem, target: Target) -> Variant:
        boxes, shared = self._boxes(target), self.shared_bytes(problem, target)
        params = asdict(self) | {"hopper": is_hopper(target), "boxes": boxes}
        params |= {"row_blocks": self.row_blocks(problem, target), "look_ahead": self._looks_ahead(target)}
        program = _program("skinny", problem, target, params, self.tokens, 32 * self.warps, shared, maps=boxes)
        return Variant(program, self.tokens, params["row_blocks"] * self.cluster, x_box=self.tokens * boxes)


@dataclass(frozen=True)
class Tiled:
    """templates/linear/tiled.cu.j2"""

    tiles: int  # of each of the block's four warps
    tokens: int
    stages: int
    resident: int

    def shared_bytes(self, problem: LinearProblem) -> int:
        return self.stages * (4 * self.tiles * problem.tile_bytes + 128 * self.tokens)

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        sums = self.tiles * self.tokens // (1 if problem.format == "fp8_block" else 2)
        registers = 40 + sums + 12 * self.tiles + self.tokens // 4  # an estimate
        if target.capability < 80:
            registers += 6 * ceil_div(self.shared_bytes(problem), 2048 * self.stages)
        if registers > register_budget(4 * self.resident):
            return False
        return self.shared_bytes(problem) <= shared_budget(target, self.resident)

    def variant(self, problem: LinearProblem, target: Target) -> Variant:
        program = _program("tiled", problem, target, asdict(self), self.tokens, 128, self.shared_bytes(problem))
        return Variant(program, self.tokens, ceil_div(problem.tiles, 4 * self.tiles))


@dataclass(frozen=True)
class Wgmma:
    """templates/linear/wgmma.cu.j2"""

    groups: int
    tokens: int
    split: int = 1
    resident: int = 1
    persistent: bool = False
    most_stages: int = 8

    @property
    def tiles(self) -> int:
        return 4 * self.groups

    def _stage_bytes(self, problem: LinearProblem) -> int:
        return 128 * self.tokens + self.tiles * problem.tile_bytes

    def _staging_bytes(self) -> int:
        return 32 * self.tiles * self.tokens if self.persistent else 0

    def stages(self, problem: LinearProblem, target: Target) -> int:
        room = shared_budget(target, self.resident) - self._staging_bytes() - 16 * self.most_stages
        return min(self.most_stages, room // self._stage_bytes(problem))

    def shared_bytes(self, problem: LinearProblem, target: Target) -> int:
        stages = self.stages(problem, target)
        inbox = ceil_div(self.tokens // 8, self.split) * self.split * self.tiles * _FRAGMENT_BYTES
        ring = stages * self._stage_bytes(problem) + self._staging_bytes()
        return max(ring, inbox if self.split > 1 else 0) + 16 * stages

    def _registers(self, problem: LinearProblem) -> int:
        """Of a consumer thread: an estimate."""
        return 60 + self.tokens if problem.format == "fp8_block" else 48 + self.tokens // 2

    def _moved_registers(self, problem: LinearProblem) -> int:
        """What a consumer thread grows to if it needs the producer's registers, else 0."""
        if self.resident > 1 or self._registers(problem) <= register_budget(4 * self.groups + 1):
            return 0
        return {2: 232, 3: 160}.get(self.groups, 0)

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        registers = self._moved_registers(problem) or register_budget(self.resident * (4 * self.groups + 1))
        return (
            self._registers(problem) <= registers
            and self.stages(problem, target) >= 3
            and self.shared_bytes(problem, target) <= shared_budget(target, self.resident)
            and self.split <= problem.chunks
        )

    def variant(self, problem: LinearProblem, target: Target) -> Variant:
        registers = self._moved_registers(problem)
        threads = 128 * self.groups + (128 if registers else 32)  # only a whole warpgroup can give up registers
        params = asdict(self) | {"stages": self.stages(problem, target), "registers": registers, "threads": threads}
        shared = self.shared_bytes(problem, target)
        program = _program("wgmma", problem, target, params, self.tokens, threads, shared, maps=1 + self.persistent)
        width = ceil_div(problem.tiles, self.tiles) * self.split
        if self.persistent:
            return Variant(program, self.tokens, width, target.sms * self.resident, self.tokens, self.tokens)
        return Variant(program, self.tokens, width, x_box=self.tokens)


Tiling = Skinny | Tiled | Wgmma


def _program(
    kernel: str,
    problem: LinearProblem,
    target: Target,
    tiling: dict[str, Any],
    tokens: int,
    threads: int,
    shared_bytes: int,
    maps: int = 0,
) -> Program:
    overlap = is_hopper(target) and kernel != "tiled"
    if overlap:
        # An overlapped launch fills whichever SMs free up first. Room for more blocks than the plan wants on one SM
        # would spread the grid unevenly, at up to twice the time.
        shared_bytes = max(shared_bytes, shared_budget(target, tiling["resident"] + 1) + 256)
    format = get_format(problem.format)
    weights = {"bits": format.bits, "group": format.group, "tile_bytes": format.tile_bytes}
    return Program(
        name=f"linear_{kernel}",
        label=f"{problem.format}-{problem.dtype}-{problem.n}x{problem.k}-m{tokens}",
        template=f"linear/{kernel}.cu.j2",
        params=asdict(problem) | weights | tiling | {"shared_bytes": shared_bytes},
        target=target,
        arguments=(_TENSOR_MAP,) * maps + (_OPERANDS,),
        threads=threads,
        shared_bytes=shared_bytes,
        pdl=overlap,
    )
