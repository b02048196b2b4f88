"""The attention kernels' parameters, and the registers and shared memory that follow from them."""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from ...jit.program import Program
from ...jit.structs import TENSOR_MAP
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..hardware import register_budget, shared_budget
from .operands import OPERANDS
from .problem import PAGE_CLASSES, AttentionProblem

_WORK_TILE_BYTES = 48  # WorkTile in templates/attention/operands.cu.j2
_MOST_CTAS_PER_WORKER = 8


def _round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


@dataclass(frozen=True)
class Variant:
    """One kernel of a layer, with what its launch needs."""

    program: Program
    combine: Program | None  # joins the partial results of a kernel that splits the keys
    rows: int  # of a tile: query tokens times the heads packed with them
    packs: int  # a pack is the query heads that share a tile
    keys: int  # in a block of keys
    ctas_per_sm: int
    ctas_per_worker: int = 1  # with split-KV: neighbouring CTAs that take the same keys of different packs
    persistent: bool = True
    tma_keys: int = 0  # in a TMA tile; 0 if the kernel takes no tensor maps

    @property
    def programs(self) -> list[Program]:
        return [self.program, self.combine] if self.combine else [self.program]

    def scratch_bytes(self, problem: AttentionProblem, ctas: int) -> int:
        """Each CTA leaves the partial results of at most two splits."""
        return 2 * ctas * (_WORK_TILE_BYTES + self.rows * (8 + 4 * problem.value_dim))


@dataclass(frozen=True)
class Mma:
    """templates/attention/mma.cu.j2"""

    row_warps: int
    row_tiles: int  # of 16 rows, per warp
    key_warps: int
    slices: int
    keys: int
    stages: int
    ctas_per_sm: int
    hold_q: bool  # in registers, rather than in shared memory
    split: bool = False
    soft_exp: int = 0  # one fragment of scores in this many takes exp2 from a polynomial
    guess: bool = False  # compute a block's probabilities before knowing its maxima, which holds more registers

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def warps(self) -> int:
        return self.row_warps * self.key_warps * self.slices

    def _widths(self, problem: AttentionProblem) -> tuple[int, int, int]:
        """One warp's padded share of the columns of K, of V, and of the queries."""
        k = _round_up(ceil_div(problem.head_dim, self.slices), 32 // problem.element_bytes)
        v = _round_up(ceil_div(problem.value_dim, self.slices), 32)
        return k, v, k + v * problem.absorbed

    def _stage_bytes(self, problem: AttentionProblem) -> int:
        return self.keys * sum(
            _round_up(self.slices * width * problem.element_bytes, 128) for width in self._widths(problem)[:2]
        )

    def shared_bytes(self, problem: AttentionProblem) -> int:
        _, v, q = self._widths(problem)
        handover = (self.key_warps - 1) * self.rows * self.slices * (4 * v + 32)
        scores = 4 * self.rows * self.keys * self.slices if self.slices > 1 else 0
        queries = 0 if self.hold_q else 32 * self.warps * self.row_tiles * q
        return max(self.stages * self._stage_bytes(problem), handover) + scores + queries

    def has_registers(self, problem: AttentionProblem, target: Target) -> bool:
        """An estimate."""
        _, v, q = self._widths(problem)
        registers = 44 + self.row_tiles * (8 + v // 2 + self.keys // self.key_warps // 2 + self.hold_q * q // 4)
        if not target.has.cp_async:
            registers += 24 + 7 * ceil_div(self._stage_bytes(problem), 512 * self.warps)
        return registers <= register_budget(self.ctas_per_sm * self.warps)

    def has_room(self, problem: AttentionProblem, target: Target) -> bool:
        return self.shared_bytes(problem) <= shared_budget(target, self.ctas_per_sm)

    def variant(self, problem: AttentionProblem, target: Target) -> Variant:
        k, v, _ = self._widths(problem)
        shared = self.shared_bytes(problem)
        if target.has.pdl:
            # With PDL, CTAs go to whichever SMs free up first, so leave no room on an SM for an extra one.
            shared = max(shared, shared_budget(target, self.ctas_per_sm + 1) + 256)
        read_once = self.split and self.rows <= 32 and problem.heads_per_kv <= self.rows
        params = {"k_width": k, "v_width": v, "read_once": read_once}
        return _variant("mma", self, problem, target, params, 32 * self.warps, shared)


@dataclass(frozen=True)
class Wgmma:
    """templates/attention/wgmma.cu.j2"""

    warpgroups: int  # of consumers; each has a q tile of 64 rows
    keys: int
    stages: int = 2
    split: bool = False
    soft_exp: int = 0
    ctas_per_sm: ClassVar[int] = 1

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    def _needed_registers(self, problem: AttentionProblem) -> int:
        """Of a consumer thread: an estimate."""
        return 28 + _round_up(problem.value_dim, 32) // 2 + 3 * self.keys // 4

    def _registers(self, problem: AttentionProblem) -> tuple[int, int]:
        """Of a producer thread and of a consumer thread."""
        if self.warpgroups == 3:
            return 32, 160
        return (40, 232) if self._needed_registers(problem) > 208 and _tma_keys(problem, self.keys) else (56, 224)

    def fits(self, problem: AttentionProblem, target: Target) -> bool:
        if self._needed_registers(problem) > self._registers(problem)[1]:
            return False
        return _producer_bytes(self, problem) <= target.shared_bytes

    def variant(self, problem: AttentionProblem, target: Target) -> Variant:
        producer, consumer = self._registers(problem)
        params = {"producer_registers": producer, "consumer_registers": consumer}
        params["tma_keys"] = _tma_keys(problem, self.keys)
        params["early"] = min(self.keys // 32, 2 if problem.ver == 4 else 4)
        params["v_width"] = _round_up(problem.value_dim, 32)
        threads = 128 * (self.warpgroups + 1)
        return _variant("wgmma", self, problem, target, params, threads, _producer_bytes(self, problem))


@dataclass(frozen=True)
class Tcgen05:
    """templates/attention/tcgen05.cu.j2"""

    keys: int
    soft_exp: int = 0
    stages: int = 2
    split: ClassVar[bool] = False
    ctas_per_sm: ClassVar[int] = 1
    rows: ClassVar[int] = 256

    def shared_bytes(self, problem: AttentionProblem) -> int:
        return _producer_bytes(self, problem) + 128 + 8 * self.rows

    def fits(self, problem: AttentionProblem, target: Target) -> bool:
        return _tma_keys(problem, self.keys) > 0 and self.shared_bytes(problem) <= target.shared_bytes

    def variant(self, problem: AttentionProblem, target: Target) -> Variant:
        # The four warpgroups start with 128 registers per thread, and must not end with more in all.
        params = {"softmax_registers": 192, "correction_registers": 72, "producer_registers": 56}
        params |= {"tma_keys": _tma_keys(problem, self.keys), "q_tiles": 2, "split": self.split}
        return _variant("tcgen05", self, problem, target, params, 512, self.shared_bytes(problem))


Tiling = Mma | Wgmma | Tcgen05


def _tma_keys(problem: AttentionProblem, block_keys: int) -> int:
    """The keys in a TMA tile, or 0 if threads must gather them: the tiles would be too small, or the cache is FP8."""
    keys = math.gcd(problem.page_class, block_keys)
    return keys if keys >= 8 and not problem.fp8_kv else 0


def _producer_bytes(tiling: Wgmma | Tcgen05, problem: AttentionProblem) -> int:
    """The size of Shared in templates/attention/producer.cu.j2."""
    k, v = (128 * ceil_div(width, 64) for width in (problem.head_dim, problem.value_dim))
    return tiling.rows * k + tiling.stages * tiling.keys * (k + v) + 512


def _variant(
    kernel: str,
    tiling: Tiling,
    problem: AttentionProblem,
    target: Target,
    extra: dict[str, Any],
    threads: int,
    shared_bytes: int,
) -> Variant:
    pack = tiling.rows if tiling.split and problem.heads_per_kv % tiling.rows == 0 else problem.heads_per_kv
    packs = problem.heads // pack
    ctas_per_worker = max(n for n in range(1, _MOST_CTAS_PER_WORKER + 1) if packs % n == 0) if tiling.split else 1
    shape = {"rows": tiling.rows, "pack": pack, "ctas_per_worker": ctas_per_worker}
    any_multiple = problem.page_class in PAGE_CLASSES  # then only the TMA tiles depend on the class
    pages = {"any_multiple": any_multiple, "page_size": min(PAGE_CLASSES) if any_multiple else problem.page_size}
    params = asdict(problem) | pages | asdict(tiling) | shape | extra
    label = (
        f"{problem.dtype}-h{problem.heads}x{problem.kv_heads}-d{problem.head_dim}x{problem.value_dim}-m{tiling.rows}"
    )
    tma_keys = extra.get("tma_keys", 0)

    def program(name: str, maps: int, threads: int, shared_bytes: int) -> Program:
        arguments, template = (TENSOR_MAP,) * maps + (OPERANDS,), f"attention/{name}.cu.j2"
        pdl = target.has.pdl
        return Program(f"attention_{name}", label, template, params, target, arguments, threads, shared_bytes, pdl)

    main = program(kernel, 2 * bool(tma_keys), threads, shared_bytes)
    # The combine kernel has few threads, so that with PDL it fits on the SMs beside the first kernel while it waits.
    combiners = min(
        max(_round_up((min(2 * pack, 16) if tiling.rows == 16 else tiling.rows) * problem.value_dim // 16, 32), 64), 512
    )
    combine = program("combine", 0, combiners, 0) if tiling.split else None
    persistent = tiling.split or kernel != "mma"
    return Variant(
        main, combine, tiling.rows, packs, tiling.keys, tiling.ctas_per_sm, ctas_per_worker, persistent, tma_keys
    )
