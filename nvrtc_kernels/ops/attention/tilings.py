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

COUNTER_BYTES = 128  # Counters in templates/attention/results.cu.j2
_SLOTS_PER_CTA = {"decode": 2, "prefill": 3}
_MOST_CTAS_PER_WORKER = 8
_WIDENER_REGISTERS = 40


def _round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


@dataclass(frozen=True)
class Variant:
    """One kernel of a layer, with what its launch needs."""

    program: Program
    combine: Program | None  # only a decode kernel has one; it joins the splits that are too large for that kernel
    rows: int  # of a tile: query tokens times the heads that share their keys
    keys: int  # in a block of keys
    ctas_per_sm: int
    slots_per_cta: int  # for the results of splits; 0 if it takes each tile whole
    ctas_per_worker: int = 1  # in decode: neighbouring CTAs that take the same keys of different heads
    persistent: bool = True
    tma_keys: int = 0  # in a TMA tile; 0 if the kernel takes no tensor maps

    @property
    def programs(self) -> list[Program]:
        return [self.program, self.combine] if self.combine else [self.program]

    def scratch_bytes(self, problem: AttentionProblem, ctas: int) -> int:
        return COUNTER_BYTES + self.slots_per_cta * ctas * (128 + self.rows * (8 + 4 * problem.value_dim))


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
    stream: bool = False  # decode's tile scheduler, which always splits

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
        *_, q = self._widths(problem)
        parts = self.key_warps * self.rows * (4 * problem.value_dim + 40) if self.key_warps > 1 else 0
        scores = 4 * self.rows * self.keys * self.slices if self.slices > 1 else 0
        queries = 0 if self.hold_q else 32 * self.warps * self.row_tiles * q
        return max(self.stages * self._stage_bytes(problem), parts) + scores + queries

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
        read_once = self.stream and problem.heads_per_kv <= self.rows and not problem.sparse
        params = {"k_width": k, "v_width": v, "read_once": read_once, "storing_warps": self.warps}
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
        is_tight = self._needed_registers(problem) > 208 and not problem.fp8_kv
        producer = 40 if is_tight and _tma_keys(problem, self.keys) else 56
        return producer, _consumer_registers(problem, producer)

    def fits(self, problem: AttentionProblem, target: Target) -> bool:
        if self._needed_registers(problem) > self._registers(problem)[1]:
            return False
        return _producer_bytes(self, problem) <= target.shared_bytes

    def variant(self, problem: AttentionProblem, target: Target) -> Variant:
        params = {"early": min(self.keys // 32, 2 if problem.ver == 4 else 4)}
        params["v_width"] = _round_up(problem.value_dim, 32)
        shared = _producer_bytes(self, problem)
        return _hopper_variant("wgmma", self, problem, target, params, self._registers(problem), shared)


@dataclass(frozen=True)
class Latent:
    """templates/attention/latent.cu.j2"""

    keys: int
    stages: int = 2
    split: bool = False
    soft_exp: int = 0
    warpgroups: ClassVar[int] = 2
    ctas_per_sm: ClassVar[int] = 1
    rows: ClassVar[int] = 64

    def shared_bytes(self, problem: AttentionProblem) -> int:
        return _producer_bytes(self, problem) + 128 * self.keys + 2320

    def fits(self, problem: AttentionProblem, target: Target) -> bool:
        is_possible = target.has.wgmma and problem.absorbed and problem.value_dim % 128 == 0
        return is_possible and self.shared_bytes(problem) <= target.shared_bytes

    def variant(self, problem: AttentionProblem, target: Target) -> Variant:
        registers = 56, _consumer_registers(problem, 56)
        params = {"v_width": problem.value_dim // 2}
        return _hopper_variant("latent", self, problem, target, params, registers, self.shared_bytes(problem))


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
        return (
            not problem.fp8_kv
            and _tma_keys(problem, self.keys) > 0
            and self.shared_bytes(problem) <= target.shared_bytes
        )

    def variant(self, problem: AttentionProblem, target: Target) -> Variant:
        # The four warpgroups start with 128 registers per thread, and must not end with more in all.
        params = {"softmax_registers": 192, "correction_registers": 72, "producer_registers": 56}
        params |= {"tma_keys": _tma_keys(problem, self.keys), "q_tiles": 2, "split": self.split}
        return _variant("tcgen05", self, problem, target, params, 512, self.shared_bytes(problem))


Tiling = Mma | Wgmma | Latent | Tcgen05


def _tma_keys(problem: AttentionProblem, block_keys: int) -> int:
    """The keys in a TMA tile, or 0 if threads must gather them: the tiles would be too small, or keys are chosen."""
    keys = math.gcd(problem.page_class, block_keys)
    return keys if keys >= 8 and not problem.sparse else 0


def _producer_bytes(tiling: Wgmma | Latent | Tcgen05, problem: AttentionProblem) -> int:
    """The size of Shared in templates/attention/producer.cu.j2."""
    k, v = 128 * ceil_div(problem.head_dim, 128 if problem.fp8_q else 64), 128 * ceil_div(problem.value_dim, 64)
    return tiling.rows * (k + v * problem.absorbed) + tiling.stages * tiling.keys * (k + v) + 640


def _widens(problem: AttentionProblem) -> bool:
    return problem.fp8_kv or problem.scaled_v


def _consumer_registers(problem: AttentionProblem, producer: int) -> int:
    """What the other warpgroups leave to each of two consumers."""
    return (512 - producer - _WIDENER_REGISTERS * _widens(problem)) // 16 * 8


def _hopper_variant(
    kernel: str,
    tiling: Wgmma | Latent,
    problem: AttentionProblem,
    target: Target,
    params: dict[str, Any],
    registers: tuple[int, int],
    shared_bytes: int,
) -> Variant:
    params |= {"producer_registers": registers[0], "consumer_registers": registers[1]}
    params |= {"widener_registers": _WIDENER_REGISTERS, "storing_warps": 4 * tiling.warpgroups}
    params["tma_keys"] = _tma_keys(problem, tiling.keys)
    threads = 128 * (tiling.warpgroups + 1 + _widens(problem))
    return _variant(kernel, tiling, problem, target, params, threads, shared_bytes)


def _variant(
    kernel: str,
    tiling: Tiling,
    problem: AttentionProblem,
    target: Target,
    extra: dict[str, Any],
    threads: int,
    shared_bytes: int,
) -> Variant:
    is_decode = isinstance(tiling, Mma) and tiling.stream
    workers = (n for n in range(1, _MOST_CTAS_PER_WORKER + 1) if problem.kv_heads % n == 0)
    shape = {
        "slots_per_cta": _SLOTS_PER_CTA["decode" if is_decode else "prefill"] * tiling.split,
        "ctas_per_worker": max(workers) if is_decode else 1,
        "persistent": tiling.split or kernel != "mma",
    }
    any_multiple = problem.page_class in PAGE_CLASSES  # then only the TMA tiles depend on the class
    pages = {"any_multiple": any_multiple, "page_size": min(PAGE_CLASSES) if any_multiple else problem.page_size}
    params = asdict(problem) | pages | asdict(tiling) | shape | {"rows": tiling.rows} | extra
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
    combine = program("combine", 0, 128, 0) if is_decode else None
    return Variant(main, combine, tiling.rows, tiling.keys, tiling.ctas_per_sm, **shape, tma_keys=tma_keys)  # type: ignore[arg-type]
