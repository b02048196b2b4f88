"""The kernels' parameters, and the registers and shared memory that follow from them."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..hardware import is_hopper, register_budget, shared_budget
from .problem import MmFp4Problem, QuantizeProblem

ELEMENTWISE_THREADS = 256
_OPERANDS = "9Pq2i"  # templates/mm_fp4/operands.cu.j2
_QUANTIZE_OPERANDS = "4Pq3i4x"  # templates/mm_fp4/quantize.cu.j2
_TENSOR_MAP = "128s"
_FRAGMENT_BYTES = 512
_PART_BYTES = 2048  # a span's codes of one tile, or its scales of one slab
_SLAB_TILES = 8


@dataclass(frozen=True)
class Skinny:
    """templates/mm_fp4/skinny.cu.j2"""

    tiles: int  # of 16 rows of weights, per block
    tokens: int
    teams: int  # of four warps
    cluster: int
    stages: int
    resident: int  # blocks per SM
    native: bool = False  # SM120's block-scaled MMA, in place of 16-bit ones

    def blocks(self, problem: MmFp4Problem, rows: int) -> int:
        return ceil_div(problem.tiles, self.tiles) * ceil_div(rows, self.tokens) * self.cluster

    def uses_copy_engine(self, target: Target) -> bool:
        return self.native or is_hopper(target)

    def slabs(self, problem: MmFp4Problem) -> int:
        """The most slabs of scales that one block's rows lie in. The last block ends with the last tile."""
        firsts = (min(block * self.tiles, problem.tiles - self.tiles) for block in (*range(_SLAB_TILES), problem.tiles))
        return max(ceil_div(first % _SLAB_TILES + self.tiles, _SLAB_TILES) for first in firsts)

    def shared_bytes(self, problem: MmFp4Problem) -> int:
        fragments = self.tiles * self.tokens // 8
        stage = (self.tiles + self.slabs(problem)) * _PART_BYTES + _round_up(192 * self.tokens)
        sums = 4 * self.teams * fragments * _FRAGMENT_BYTES
        inbox = ceil_div(fragments, self.cluster) * self.cluster * _FRAGMENT_BYTES if self.cluster > 1 else 0
        rest = inbox + _epilogue_bytes(self) + 8 * self.teams * self.stages + 16
        return _round_up(max(self.teams * self.stages * stage, sums)) + _round_up(rest)

    def _registers(self, problem: MmFp4Problem, target: Target) -> int:
        """An estimate."""
        registers = 36 + self.tiles * self.tokens // 2 + self.tiles + self.tokens * 9 // 8
        if not self.uses_copy_engine(target):
            registers += 8 + (6 * (self.tiles + self.slabs(problem) + 3) if target.capability < 80 else self.tiles)
        return registers

    def fits(self, problem: MmFp4Problem, target: Target) -> bool:
        return (
            self.tiles <= problem.tiles
            and self._registers(problem, target) <= register_budget(4 * self.teams * self.resident)
            and self.shared_bytes(problem) <= shared_budget(target, self.resident)
        )

    def program(self, problem: MmFp4Problem, target: Target) -> Program:
        copy_engine, shared_bytes = self.uses_copy_engine(target), self.shared_bytes(problem)
        if is_hopper(target):  # as for the linear kernels: an overlapped launch must not crowd some SMs
            shared_bytes = max(shared_bytes, shared_budget(target, self.resident + 1) + 256)
        params = asdict(self) | {"slabs": self.slabs(problem), "copy_engine": copy_engine, "shared_bytes": shared_bytes}
        return Program(
            name="mm_fp4_native" if self.native else "mm_fp4_skinny",
            label=f"{problem.dtype}-{problem.n}x{problem.k}-m{self.tokens}",
            template="mm_fp4/skinny.cu.j2",
            params=params | _common(problem) | {"n": problem.n} | ({"bounded_waits": True} if self.native else {}),
            target=target,
            arguments=(_TENSOR_MAP, _TENSOR_MAP) * copy_engine + (_OPERANDS,),
            threads=128 * self.teams,
            shared_bytes=shared_bytes,
            pdl=copy_engine,
        )


@dataclass(frozen=True)
class Wgmma:
    """templates/mm_fp4/wgmma.cu.j2, which runs after widen_program."""

    tokens: int
    tiles: ClassVar[int] = _SLAB_TILES
    stages: ClassVar[int] = 5

    def blocks(self, problem: MmFp4Problem, rows: int) -> int:
        return ceil_div(problem.tiles, self.tiles) * ceil_div(rows, self.tokens)

    def uses_copy_engine(self, target: Target) -> bool:
        return True

    def program(self, problem: MmFp4Problem, target: Target) -> Program:
        shared_bytes = self.stages * (128 * self.tokens + 16) + 2 * (self.tiles + 1) * _PART_BYTES
        shared_bytes = max(shared_bytes + _epilogue_bytes(self), shared_budget(target, 2) + 256)
        params = {"n": problem.n, "format": "nvfp4", "tokens": self.tokens, "stages": self.stages}
        return Program(
            name="mm_fp4_wgmma",
            label=f"{problem.dtype}-{problem.n}x{problem.k}-m{self.tokens}",
            template="mm_fp4/wgmma.cu.j2",
            params=params | _common(problem) | {"shared_bytes": shared_bytes},
            target=target,
            arguments=(_TENSOR_MAP, _TENSOR_MAP, _OPERANDS),
            threads=32 * self.tiles + 32,
            shared_bytes=shared_bytes,
            pdl=True,
        )


Tiling = Skinny | Wgmma


def widen_program(problem: MmFp4Problem, target: Target) -> Program:
    return _elementwise("widen", QuantizeProblem(problem.k, "fp16"), target, ("P", "P", "P", "i"))


def quantize_program(problem: QuantizeProblem, target: Target) -> Program:
    return _elementwise("quantize", problem, target, (_QUANTIZE_OPERANDS,))


def _elementwise(kernel: str, problem: QuantizeProblem, target: Target, arguments: tuple[str, ...]) -> Program:
    return Program(
        name=f"fp4_{kernel}",
        label=f"{problem.dtype}-{problem.k}",
        template=f"mm_fp4/{kernel}.cu.j2",
        params=_common(problem) | {"threads": ELEMENTWISE_THREADS, "overlap": is_hopper(target)},
        target=target,
        arguments=arguments,
        threads=ELEMENTWISE_THREADS,
        pdl=is_hopper(target),
    )


def _round_up(size: int) -> int:
    """To the alignment of a swizzled box."""
    return ceil_div(size, 1024) * 1024


def _epilogue_bytes(tiling: Tiling) -> int:
    return 128 * tiling.tiles + 4 * tiling.tokens


def _common(problem: MmFp4Problem | QuantizeProblem) -> dict[str, object]:
    """The instructions are fp16's whatever the tensors hold, so that Turing serves bf16 too."""
    return {"k": problem.k, "dtype": "fp16", "bf16_tensors": problem.dtype == "bf16"}
