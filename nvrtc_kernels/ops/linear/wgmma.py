"""The parameters of templates/linear/wgmma.cu.j2, and the registers, shared memory and time that follow from them."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.problem import LinearProblem
from ..gemm.stream_k import StreamK, share
from ..gemm.tiling import FRAGMENT_BYTES, inbox_bytes
from ..hardware import ctas_on_busiest_sm, register_budget, shared_budget
from .tilings import LinearTiling


class _Rates(NamedTuple):
    """Nanoseconds of a warpgroup's mainloop for 128 values of k, fitted to timings on an H200."""

    per_token: float  # of its MMAs
    decoding: float = 0
    latency: float = 0  # which other CTAs on the SM hide
    promotion: float = 0  # per token, which other warpgroups on the SM hide


# By whether the activations are FP8, whether the mainloop promotes, and whether the weights need decoding.
_RATES = {
    (False, False, True): _Rates(1.73, 55, 66),
    (False, True, True): _Rates(1.77, 89, 76, 0.72),
    (True, False, False): _Rates(0.96),
    (True, True, False): _Rates(1.54, 0, 42, 0.44),
    (True, False, True): _Rates(0.77, 124, 80),
    (True, True, True): _Rates(1.11, 73, 18, 0.57),
}
_TRANSPOSED_RATES = {64: _Rates(1.64, 0, 16, 0.33), 128: _Rates(1.18, 0, 0, 0.43)}


@dataclass(frozen=True)
class Wgmma(LinearTiling):
    warpgroups: int  # consumers
    tokens: int
    split_k: int = 1
    ctas_per_sm: int = 1
    persistent: bool = False
    most_stages: int = 8
    depth: int = 1  # k-blocks in a stage
    streams: bool = False  # whether persistent CTAs share their last tiles by stream-K. That needs no other program.
    multicast: bool = False  # whether pairs of persistent CTAs share each copy of x
    transposed_rows: int = 0  # of an output tile, if tokens are the A operand

    @property
    def tiles(self) -> int:
        return self.transposed_rows // 16 or 4 * self.warpgroups

    def schedules(self) -> tuple[LinearTiling, ...]:
        return (self, replace(self, streams=True)) if self.persistent else (self,)

    def deepened(self, problem: LinearProblem, target: Target) -> "Wgmma":
        """Stages of two k-blocks spare instructions, and scales need them. Otherwise they pay only if four fit."""
        deep = replace(self, depth=2)
        pays = self.tokens <= 128 and deep._stages(problem, target) >= 4
        return deep if pays or problem.input_format or problem.promotion_k else self

    def _steps(self, problem: LinearProblem) -> int:
        return ceil_div(problem.k_blocks, self.depth)

    def x_tile_rows(self, problem: LinearProblem, target: Target, size: int) -> tuple[int, ...]:
        return min(size, self.tokens // (1 + self.multicast)), (size - 1) % self.tokens + 1

    def y_tile_rows(self, problem: LinearProblem, target: Target) -> int:
        return self._y_buffers(problem, target)[0]

    def _stage_bytes(self, problem: LinearProblem) -> int:
        """With its mbarriers."""
        x = 128 * self.tokens * (1 if problem.input_format else self.depth)
        scales = 0
        if problem.spec.has_block_scales:
            scales = 4 * self.tokens if problem.input_format else 16
            scales += 4 * self.tiles * (1 + problem.gated) * 128 // problem.spec.block[1]
        return x + self.depth * self.tiles * problem.spec.stage_bytes + scales + 16

    def _stages_beside(self, problem: LinearProblem, target: Target, y_buffers: tuple[int, int]) -> int:
        room = shared_budget(target, self.ctas_per_sm) - 128 * self.warpgroups * y_buffers[0] * y_buffers[1]
        return min(self.most_stages, room // self._stage_bytes(problem))

    def _y_buffers(self, problem: LinearProblem, target: Target) -> tuple[int, int]:
        """The tokens of each, and how many a warpgroup has. Large ones give way to the first stages."""
        if not self.persistent:
            return 0, 0
        options = [(self.tokens, 1), *((size, 2) for size in (64, 48, 32) if self.tokens % (2 * size) == 0)]
        if self.transposed_rows:
            whole = self.tiles // 4 * self.tokens // 64 // self.warpgroups
            options = [(64, buffers) for buffers in (4, 2, 1) if buffers <= whole]
        return max(options, key=lambda option: min(self._stages_beside(problem, target, option), 4))

    def _stages(self, problem: LinearProblem, target: Target) -> int:
        return self._stages_beside(problem, target, self._y_buffers(problem, target))

    def _shared_bytes(self, problem: LinearProblem, target: Target) -> int:
        stages, (rows, buffers) = self._stages(problem, target), self._y_buffers(problem, target)
        ring = stages * self._stage_bytes(problem) + 128 * self.warpgroups * rows * buffers
        return max(ring, 4 * self.warpgroups * inbox_bytes(self.tokens // 8, self.split_k) + 16 * stages)

    def _parts(self, problem: LinearProblem) -> int:
        """Of the tokens, which take turns at one set of partial accumulators."""
        return 2 if problem.promotion_k and self.tokens > 192 and not self.transposed_rows else 1

    def _registers(self, problem: LinearProblem) -> int:
        """Of a consumer thread."""
        accumulators = self.tiles * self.tokens // (8 * self.warpgroups)
        if problem.promotion_k:
            partials = (self.transposed_rows or self.tokens // self._parts(problem)) // 2
            has_few = problem.promotion_k == 128 and (self.transposed_rows or not problem.has_stage_scales)
            many = 104 if problem.has_stage_scales and self.tokens > 160 else 64
            return accumulators + partials + (40 if has_few else many)
        if problem.input_format:
            return accumulators * 3 // 2 + (40 if self.persistent or problem.has_plain_operands else 56)
        return ceil_div(accumulators, 16) * 16 + problem.spec.registers + 40 + 8 * self.depth

    def _moved_registers(self, problem: LinearProblem) -> int:
        """What a consumer thread grows to if it needs the producer's registers, else 0."""
        if self.ctas_per_sm > 1 or self._registers(problem) + 8 <= register_budget(4 * self.warpgroups + 1):
            return 0
        return {2: 232 if problem.spec.has_block_scales else 240, 3: 160}.get(self.warpgroups, 0)

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        registers = self._moved_registers(problem) or register_budget(self.ctas_per_sm * (4 * self.warpgroups + 1))
        return (
            self._registers(problem) <= registers
            # ptxas wants one wgmma's operands to fit in the registers that a thread starts with.
            and self.tokens // 2 + 32 <= register_budget(4 * self.warpgroups + 4)
            and self._stages(problem, target) >= 3
            and self._shared_bytes(problem, target) <= shared_budget(target, self.ctas_per_sm)
            and self.split_k <= self._steps(problem)
        )

    def program(self, problem: LinearProblem, target: Target) -> Program:
        registers, (rows, buffers) = self._moved_registers(problem), self._y_buffers(problem, target)
        threads = 128 * self.warpgroups + (128 if registers else 32)  # only a whole warpgroup can give up registers
        params = asdict(self) | {"stages": self._stages(problem, target), "registers": registers}
        params |= {
            "tiles": self.tiles,
            "slice": rows,
            "buffers": buffers,
            "producer_registers": {232: 40, 240: 24, 160: 32}.get(registers),
        }
        params |= {"streams": None, "parts": self._parts(problem), "transposed": bool(self.transposed_rows)}
        params["turns"] = bool(problem.promotion_k) and self.warpgroups == 2
        params["shared_a"] = bool(self.transposed_rows) or problem.has_plain_operands
        params["late_terms"] = bool(registers and (problem.input_format or problem.promotion_k))
        return self._program(problem, target, params, threads, self._shared_bytes(problem, target), pdl=True)

    def work_tiles(self, problem: LinearProblem, size: int) -> int:
        return ceil_div(size, self.tokens) * ceil_div(problem.tiles, self.tiles * (1 + self.multicast)) * self.split_k

    def _workers(self, problem: LinearProblem, target: Target, size: int) -> int:
        most = self.work_tiles(problem, size)
        if self.streams:
            most *= ceil_div(self._steps(problem), 4)
        return min(most, target.sms * self.ctas_per_sm // (1 + self.multicast)) if self.persistent else most

    def grid(self, problem: LinearProblem, target: Target, size: int) -> int:
        return self._workers(problem, target, size) * (1 + self.multicast)

    def stream_k(self, problem: LinearProblem, target: Target, size: int) -> StreamK | None:
        if not self.streams:
            return StreamK() if self.persistent else None
        cta_bytes = self.tiles * self.tokens // 8 * FRAGMENT_BYTES + 32 * self.warpgroups
        workers = self._workers(problem, target, size)
        return share(self.work_tiles(problem, size), self._steps(problem), workers, cta_bytes * (1 + self.multicast))

    def cost(self, problem: LinearProblem, target: Target, size: int) -> float:
        """About nanoseconds."""
        rates = _RATES[bool(problem.input_format), bool(problem.promotion_k), not problem.has_plain_operands]
        rates = _TRANSPOSED_RATES.get(self.transposed_rows, rates)
        ctas = ctas_on_busiest_sm(self.grid(problem, target, size), self.split_k, target)
        area, together = self.tiles * self.tokens / 4, min(ctas, self.ctas_per_sm)
        exposed = rates.latency + rates.promotion * area * (self.warpgroups == 1)
        arithmetic = rates.per_token * area + rates.decoding * self.warpgroups + exposed / together
        weight_bytes = 2 * self.tiles * problem.spec.stage_bytes
        step = _overlapped(arithmetic, 28 + 0.0113 * weight_bytes)
        work_tiles, workers = self.work_tiles(problem, size), self._workers(problem, target, size)
        if self.persistent:
            shares = self.streams and work_tiles % workers
            tiles = ctas * (work_tiles / workers if shares else ceil_div(work_tiles, workers))
            ends = 2430 + 630 * self.multicast + 4.8 * area * ceil_div(work_tiles, workers)
            ends += 1640 + area * (5.1 + 2 * ceil_div(workers, work_tiles)) if shares else 0
        else:
            reduction = 146 * (self.split_k > 1) + 99 * self.split_k + 400 * bool(problem.input_format)
            tiles, ends = ctas, 400 + ceil_div(ctas, self.ctas_per_sm) * (1680 + 7.9 * area * together + reduction)
        if problem.input_format:  # CTAs wait for the SMs that the quantiser holds
            ends += 1640 * min(1, self.grid(problem, target, size) / target.sms)
        steps = ceil_div(self._steps(problem), self.split_k) * self.depth / 2
        x_bytes = self.tokens * (128 if problem.input_format else 256)
        l2 = 4.6e-5 * work_tiles * steps * (weight_bytes * (1 + self.multicast) + x_bytes)
        # Weights that several blocks of tokens read come from memory more slowly.
        memory = problem.n * problem.k * problem.spec.bits / 8 * (2.86e-4 if size > self.tokens else 2.22e-4)
        return _overlapped(tiles * steps * step, memory, l2) + ends


def _overlapped(*times: float) -> float:
    """Kinds of work that run side by side still hinder each other."""
    return float(sum(time**3 for time in times) ** (1 / 3))
