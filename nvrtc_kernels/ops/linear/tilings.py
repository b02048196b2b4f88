"""The skinny and the tiled kernels' parameters, and the registers, shared memory and time that follow from them.

The estimates of time were fitted to timings on Hopper.
"""

from dataclasses import asdict, dataclass
from typing import ClassVar

from ...jit.program import Program
from ...jit.structs import TENSOR_MAP, Field, Struct
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.problem import LinearProblem
from ..gemm.stream_k import STREAM_K, StreamK
from ..gemm.tiling import FRAGMENT_BYTES, Tiling, inbox_bytes, tiled_stage_bytes, uncrowded
from ..hardware import ctas_on_busiest_sm, register_budget, shared_budget

OPERANDS = Struct(
    "Operands",
    Field("const u8*", "tiles"),
    Field("const float*", "scales"),
    Field("const float*", "float_bias", "either bias may be null"),
    Field("const u16*", "narrow_bias"),
    Field("const u16*", "x", "its rows are 16-byte aligned"),
    Field("u16*", "y"),
    Field("i64", "x_stride"),
    Field("i64", "y_stride"),
    Field("int", "m"),
)
LINK = Struct(
    "Link",
    Field("float*", "squares", "[token][tile of the norm's width]; null without a norm"),
    Field("u16*", "total", "null in the launch after the norm; dense, as are the residual and y"),
    Field("const u16*", "residual"),
    Field("const u8*", "weight"),
    Field("int", "float_weight"),
    Field("float", "weight_offset"),
    Field("float", "eps"),
    Field("int", "settled", "whether every write of the weights ended before the previous launch's PDL wait"),
)
NO_LINK = (0,) * len(LINK.fields)
_EPILOGUE_BYTES = 160  # per tile


class LinearTiling(Tiling[LinearProblem]):
    ctas_per_sm: int
    takes_link: ClassVar[bool] = False  # before its operands

    def schedules(self) -> tuple["LinearTiling", ...]:
        """The ways to launch its program."""
        return (self,)

    def x_tile_rows(self, problem: LinearProblem, target: Target, size: int) -> tuple[int, ...]:
        """For each tensor map of x that the kernel takes, the rows of its tile."""
        return ()

    def stream_k(self, problem: LinearProblem, target: Target, size: int) -> StreamK | None:
        """A persistent kernel takes one, after a tensor map of y."""
        return None

    def y_tile_rows(self, problem: LinearProblem, target: Target) -> int:
        """Of that map's tile."""
        return 0

    def _program(
        self, problem: LinearProblem, target: Target, params: dict[str, object], threads: int, shared: int, pdl: bool
    ) -> Program:
        kernel, maps = type(self).__name__.lower(), (TENSOR_MAP,) * len(self.x_tile_rows(problem, target, 1))
        persistence = (TENSOR_MAP, STREAM_K) if self.y_tile_rows(problem, target) else ()
        return Program(
            name=f"linear_{kernel}",
            label=f"{problem.label}-m{self.tokens}",
            template=f"linear/{kernel}.cu.j2",
            params=problem.template_params() | params,
            target=target,
            arguments=(*maps, *persistence, *[LINK] * self.takes_link, OPERANDS),
            threads=threads,
            shared_bytes=uncrowded(shared, target, self.ctas_per_sm) if pdl else shared,
            pdl=pdl,
        )


@dataclass(frozen=True)
class Skinny(LinearTiling):
    """templates/linear/skinny.cu.j2"""

    tiles: int
    tokens: int
    warps: int
    cluster: int
    stages: int
    ctas_per_sm: int
    many_token_blocks: bool = False
    takes_link: ClassVar[bool] = True

    def row_blocks(self, problem: LinearProblem, target: Target) -> int:
        """Enough for `tiles` each; or more, some of one tile fewer, if that relieves the busiest SM."""
        fewest = ceil_div(problem.tiles, self.tiles)
        per_sm = ctas_on_busiest_sm(fewest * self.cluster, self.cluster, target)
        relieves = ceil_div(problem.tiles * self.cluster, target.sms) < per_sm * self.tiles
        if not relieves or self.cluster > 2 or self.tiles == 1 or not 1 < per_sm <= self.ctas_per_sm:
            return fewest
        return max(fewest, min(per_sm * target.sms // self.cluster, problem.tiles // (self.tiles - 1)))

    def _has_tma_x(self, target: Target) -> bool:
        """TMA brings x through the ring. For up to 8 tokens, plain loads are faster."""
        return target.has.tma and self.tokens > 8

    def x_tile_rows(self, problem: LinearProblem, target: Target, size: int) -> tuple[int, ...]:
        return (min(size, self.tokens),) if self._has_tma_x(target) else ()

    def _looks_ahead(self, target: Target) -> bool:
        """Whether registers hold two steps of x."""
        return not self._has_tma_x(target) and self.tokens * self.warps < 512

    def _shared_bytes(self, problem: LinearProblem, target: Target) -> int:
        fragments = self.tiles * self.tokens // 8
        stage = self.tiles * problem.spec.stage_bytes + 128 * self.tokens * self._has_tma_x(target)
        partials = self.warps * fragments * FRAGMENT_BYTES + self.tiles * _EPILOGUE_BYTES
        rest = 8 * self.warps * self.stages + 32 + 4 * self.tokens  # the mbarriers, and the tokens' scales
        return max(self.warps * self.stages * stage, partials) + inbox_bytes(fragments, self.cluster) + rest

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        format = problem.spec
        registers = 44 + format.registers + self.tokens * (self.tiles + (5 if self._looks_ahead(target) else 2)) // 2
        registers += format.promotions * self.tokens
        if format.has_block_scales:
            registers += 6 * self.tiles
        if not target.has.tma:
            registers += (format.tile_registers + 4 * (format.bits == 8)) * self.tiles
        if not target.has.cp_async:
            registers += 12 + 6 * format.copies(self.tiles, 32)
        if registers > register_budget(self.ctas_per_sm * self.warps):
            return False
        return self._shared_bytes(problem, target) <= shared_budget(target, self.ctas_per_sm)

    def program(self, problem: LinearProblem, target: Target) -> Program:
        params = asdict(self) | {"row_blocks": self.row_blocks(problem, target)}
        params |= {"tma_x": self._has_tma_x(target), "look_ahead": self._looks_ahead(target)}
        shared = self._shared_bytes(problem, target)
        return self._program(problem, target, params, 32 * self.warps, shared, target.has.pdl)

    def grid(self, problem: LinearProblem, target: Target, size: int) -> int:
        return ceil_div(size, self.tokens) * self.row_blocks(problem, target) * self.cluster

    def cost(self, problem: LinearProblem, target: Target, size: int) -> float:
        """For one block of tokens, in units of one tile's share of an SM's time. For more, as the wide kernels'."""
        if size > self.tokens:
            ctas = ctas_on_busiest_sm(ceil_div(problem.tiles, self.tiles) * ceil_div(size, self.tokens), 1, target)
            return ctas * problem.k_blocks * (22 * self.tiles + 45) + 1000 * ceil_div(ctas, self.ctas_per_sm)
        ctas = ctas_on_busiest_sm(self.grid(problem, target, size), self.cluster, target)
        waves, warps = ceil_div(ctas, self.ctas_per_sm), self.warps * self.ctas_per_sm
        steps = ceil_div(problem.k_blocks, self.warps * self.cluster)
        turns = (ctas + waves * self.ctas_per_sm) / 2  # a last wave of fewer CTAs is only somewhat shorter
        step = self.tiles + self.tokens / (48 if target.has.tma else 14)  # x costs the same however few tiles use it
        stalls = (0.5 if problem.spec.bits == 4 else 0.2) / warps  # few warps overlap their decoding badly
        streaming = turns * self.warps * steps * step * (1 + stalls)
        ramp = 2.5 * warps * self.tiles  # the first stages arrive before any arithmetic, and the last after all loads
        latency = 10 * steps + 12 / self.ctas_per_sm + 48 * (self.cluster > 1)
        changeover = 66 / self.ctas_per_sm  # between waves, which other CTAs on the SM partly hide
        return streaming + ramp + waves * latency + (waves - 1) * changeover


@dataclass(frozen=True)
class Tiled(LinearTiling):
    """templates/linear/tiled.cu.j2"""

    tiles: int  # of each of the CTA's four warps
    tokens: int
    stages: int
    ctas_per_sm: int

    def _shared_bytes(self, problem: LinearProblem) -> int:
        return self.stages * tiled_stage_bytes(problem, 4 * self.tiles, self.tokens)

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        format = problem.spec
        accumulators = self.tiles * self.tokens // (1 if problem.promotion_k or problem.input_format else 2)
        registers = 40 + accumulators + (12 + format.registers) * self.tiles + self.tokens // 4
        if problem.input_format:
            registers += 8 + (12 + 28 * (problem.promotion_k == 32)) * self.tiles
        if not target.has.cp_async:
            registers += 6 * (format.copies(4 * self.tiles, 128) + self.tokens // 16)
        if registers > register_budget(4 * self.ctas_per_sm):
            return False
        return self._shared_bytes(problem) <= shared_budget(target, self.ctas_per_sm)

    def program(self, problem: LinearProblem, target: Target) -> Program:
        return self._program(problem, target, asdict(self), 128, self._shared_bytes(problem), pdl=False)

    def grid(self, problem: LinearProblem, target: Target, size: int) -> int:
        return ceil_div(size, self.tokens) * ceil_div(problem.tiles, 4 * self.tiles)

    def cost(self, problem: LinearProblem, target: Target, size: int) -> float:
        """About nanoseconds."""
        ctas = ctas_on_busiest_sm(self.grid(problem, target, size), 1, target)
        waves = ceil_div(ctas, self.ctas_per_sm)
        return problem.k_blocks * (ctas * (self.tiles * (1.9 * self.tokens + 30) + 60) + 110 * waves) + 1000 * waves
