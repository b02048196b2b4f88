"""The parameters of templates/mm_fp4/skinny.cu.j2, and the registers and shared memory that follow from them."""

from dataclasses import asdict, dataclass

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..linear.tilings import is_hopper, register_budget, shared_budget
from .problem import MmFp4Problem

_OPERANDS = "9Pq2i"  # templates/mm_fp4/operands.cu.j2
_TENSOR_MAP = "128s"
_FRAGMENT_BYTES = 512
_PART_BYTES = 2048  # a stage's codes of one tile, or its scales of one slab
_SLAB_TILES = 8


@dataclass(frozen=True)
class Tiling:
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
        rings = self.teams * self.stages * (self.tiles + self.slabs(problem)) * _PART_BYTES
        sums = 4 * self.teams * fragments * _FRAGMENT_BYTES
        inbox = ceil_div(fragments, self.cluster) * self.cluster * _FRAGMENT_BYTES if self.cluster > 1 else 0
        return max(rings, sums) + inbox + 128 * self.tiles + 4 * self.tokens + 8 * self.teams * self.stages + 32

    def fits(self, problem: MmFp4Problem, target: Target) -> bool:
        registers = (
            36 + self.tiles * self.tokens // 2 + self.tiles + self.tokens * (1 if self.native else 2)
        )  # an estimate
        if not self.uses_copy_engine(target):
            registers += 8 + (6 * (self.tiles + self.slabs(problem)) if target.capability < 80 else self.tiles)
        if self.tiles > problem.tiles or registers > register_budget(4 * self.teams * self.resident):
            return False
        return self.shared_bytes(problem) <= shared_budget(target, self.resident)

    def program(self, problem: MmFp4Problem, target: Target) -> Program:
        copy_engine, shared_bytes = self.uses_copy_engine(target), self.shared_bytes(problem)
        if is_hopper(target):  # as for the linear kernels: an overlapped launch must not crowd some SMs
            shared_bytes = max(shared_bytes, shared_budget(target, self.resident + 1) + 256)
        params = {"n": problem.n, "k": problem.k, "slabs": self.slabs(problem), "copy_engine": copy_engine}
        params |= {"bounded_waits": True} if self.native else {}
        return Program(
            name="mm_fp4_native" if self.native else "mm_fp4_portable",
            label=f"{problem.dtype}-{problem.n}x{problem.k}-m{self.tokens}",
            template="mm_fp4/skinny.cu.j2",
            params=asdict(self) | params | sixteen_bits(problem.dtype) | {"shared_bytes": shared_bytes},
            target=target,
            arguments=(_TENSOR_MAP,) * copy_engine + (_OPERANDS,),
            threads=128 * self.teams,
            shared_bytes=shared_bytes,
            overlap=copy_engine,
        )


def sixteen_bits(dtype: str) -> dict[str, object]:
    """The instructions are fp16's whatever the tensors hold, so that Turing serves bf16 too."""
    return {"dtype": "fp16", "bf16_tensors": dtype == "bf16"}
