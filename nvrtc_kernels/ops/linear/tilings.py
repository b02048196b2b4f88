"""The three linear kernels' parameters, and the registers and shared memory that follow from them."""

from dataclasses import asdict, dataclass

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div, get_format
from .problem import LinearProblem

_OPERANDS = "PPPPPqqii"  # templates/linear/operands.cu.j2
_TENSOR_MAP = "128s"
_FRAGMENT_BYTES = 512
_BLOCK_RESERVE = 1024  # shared memory that the driver takes for each block


def is_hopper(target: Target) -> bool:
    return target.arch == "sm_90a"


def shared_budget(target: Target, resident: int) -> int:
    """The shared memory of each of `resident` blocks on one SM."""
    return (target.shared_bytes + _BLOCK_RESERVE) // resident - _BLOCK_RESERVE


def register_budget(warps: int) -> int:
    """Per thread, with this many warps on an SM. Each quarter of an SM has 512 registers per lane."""
    return min(255, 512 // ceil_div(warps, 4) // 8 * 8)


@dataclass(frozen=True)
class Variant:
    """One kernel of a layer, with the size of its grid."""

    program: Program
    tokens: int  # per block
    width: int  # blocks per block of tokens
    most_blocks: int = 2**31 - 1  # a persistent kernel loops over the rest
    x_box: int = 0  # rows per box of the tensor maps that the kernel takes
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
    lookahead: int
    prefetch: int
    many_token_blocks: bool = False
    early: bool = False

    def shared_bytes(self, problem: LinearProblem) -> int:
        fragments = self.tiles * self.tokens // 8
        ring = ceil_div(self.stages * self.tiles * problem.tile_bytes, 128) * 128
        inbox = ceil_div(fragments, self.cluster) * self.cluster * _FRAGMENT_BYTES if self.cluster > 1 else 0
        barriers = ceil_div(8 * (self.warps * self.stages + 1), 128) * 128
        return self.warps * max(ring, fragments * _FRAGMENT_BYTES) + inbox + barriers

    def registers(self, problem: LinearProblem, target: Target) -> int:
        """An estimate, on the safe side."""
        count = 48 + self.tokens * (self.tiles + 2 * self.lookahead + 1) // 2
        if problem.format == "fp8_block":
            count += self.tokens + self.tiles * (self.lookahead + 2)
        if target.capability < 80:
            count += 6 * ceil_div(self.tiles * problem.tile_bytes, 512)
        return count

    def resident(self, problem: LinearProblem, target: Target) -> int:
        """Blocks that fit on an SM, up to 32 warps' worth."""
        return sum(
            self.shared_bytes(problem) <= shared_budget(target, blocks)
            and self.registers(problem, target) <= register_budget(blocks * self.warps)
            for blocks in range(1, 32 // self.warps + 1)
        )

    def variant(self, problem: LinearProblem, target: Target) -> Variant:
        params = asdict(self) | {"hopper": is_hopper(target), "resident": self.resident(problem, target)}
        program = _program("skinny", problem, target, params, self.tokens, 32 * self.warps, self.shared_bytes(problem))
        return Variant(program, self.tokens, ceil_div(problem.tiles, self.tiles) * self.cluster)


@dataclass(frozen=True)
class Tiled:
    """templates/linear/tiled.cu.j2"""

    row_warps: int
    token_warps: int
    tiles: int
    tokens: int
    stages: int
    resident: int

    def shared_bytes(self, problem: LinearProblem) -> int:
        weights = ceil_div(self.row_warps * self.tiles * problem.tile_bytes, 128)
        return self.stages * 128 * (weights + self.token_warps * self.tokens)

    def variant(self, problem: LinearProblem, target: Target) -> Variant:
        tokens, threads = self.token_warps * self.tokens, 32 * self.row_warps * self.token_warps
        program = _program("tiled", problem, target, asdict(self), tokens, threads, self.shared_bytes(problem))
        return Variant(program, tokens, ceil_div(problem.tiles, self.row_warps * self.tiles))


@dataclass(frozen=True)
class Wgmma:
    """templates/linear/wgmma.cu.j2"""

    groups: int
    slabs: int
    tokens: int
    split: int = 1
    pair: int = 1
    resident: int = 1
    batch: int = 2
    staged: bool = False
    prefetch: int = 8
    most_stages: int = 8

    @property
    def tiles(self) -> int:
        return 4 * self.groups * self.slabs

    def _stage_bytes(self, problem: LinearProblem) -> int:
        return 128 * self.tokens + self.tiles * problem.tile_bytes

    def _staging_bytes(self) -> int:
        return 32 * self.tiles * self.tokens if self.staged else 0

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
        sums = self.tokens if problem.format == "fp8_block" else self.tokens // 2
        return 28 + self.slabs * (sums + 28)

    def _moved_registers(self, problem: LinearProblem) -> int:
        """What a consumer thread grows to if it needs the producer's registers, else 0."""
        if self.resident > 1 or self._registers(problem) <= register_budget(4 * self.groups + 1):
            return 0
        return {2: 232, 3: 160, 4: 112}.get(self.groups, 0)

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        registers = self._moved_registers(problem) or register_budget(self.resident * (4 * self.groups + 1))
        return (
            self._registers(problem) <= registers
            and self.stages(problem, target) >= 3
            and self.shared_bytes(problem, target) <= shared_budget(target, self.resident)
            and self.split <= problem.chunks
            and (self.slabs == 1 or problem.format != "fp8_block")
        )

    def variant(self, problem: LinearProblem, target: Target) -> Variant:
        registers = self._moved_registers(problem)
        threads = 128 * self.groups + (128 if registers else 32)  # only a whole warpgroup can give up registers
        params = asdict(self) | {"stages": self.stages(problem, target), "registers": registers, "threads": threads}
        shared = self.shared_bytes(problem, target)
        program = _program("wgmma", problem, target, params, self.tokens, threads, shared)
        width = ceil_div(problem.tiles, self.tiles * self.pair) * self.pair * self.split
        most = Variant.most_blocks if self.split > 1 else max(1, target.sms * self.resident // self.pair) * self.pair
        return Variant(program, self.tokens, width, most, self.tokens // self.pair, self.tokens if self.staged else 0)


Tiling = Skinny | Tiled | Wgmma


def _program(
    kernel: str,
    problem: LinearProblem,
    target: Target,
    tiling: dict[str, object],
    tokens: int,
    threads: int,
    shared_bytes: int,
) -> Program:
    format = get_format(problem.format)
    weights = {"bits": format.bits, "group": format.group, "tile_bytes": format.tile_bytes}
    return Program(
        name=f"linear_{kernel}",
        label=f"{problem.format}-{problem.dtype}-{problem.n}x{problem.k}-m{tokens}",
        template=f"linear/{kernel}.cu.j2",
        params=asdict(problem) | weights | tiling | {"shared_bytes": shared_bytes},
        target=target,
        arguments=(_TENSOR_MAP, _TENSOR_MAP, _OPERANDS) if kernel == "wgmma" else (_OPERANDS,),
        threads=threads,
        shared_bytes=shared_bytes,
        overlap=is_hopper(target) and kernel != "tiled",
    )
