"""The three linear kernels' parameters, and the registers, shared memory and time that follow from them.

The estimates of time were fitted to timings on Hopper.
"""

from dataclasses import asdict, dataclass

from ...jit.program import Program
from ...jit.structs import TENSOR_MAP, Field, Struct
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.problem import LinearProblem
from ..gemm.tiling import FRAGMENT_BYTES, Tiling, inbox_bytes, uncrowded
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
_EPILOGUE_BYTES = 160  # per tile


class LinearTiling(Tiling[LinearProblem]):
    ctas_per_sm: int

    def tensor_maps(self, target: Target) -> int:
        """How many the kernel takes: none, that of x, or those of x and y."""
        return 0

    def _program(
        self, problem: LinearProblem, target: Target, params: dict[str, object], threads: int, shared: int, pdl: bool
    ) -> Program:
        kernel = type(self).__name__.lower()
        return Program(
            name=f"linear_{kernel}",
            label=f"{problem.format}-{problem.dtype}-{problem.n}x{problem.k}-m{self.tokens}",
            template=f"linear/{kernel}.cu.j2",
            params=problem.template_params() | params,
            target=target,
            arguments=(TENSOR_MAP,) * self.tensor_maps(target) + (OPERANDS,),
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

    def row_blocks(self, problem: LinearProblem, target: Target) -> int:
        """Enough for `tiles` each; or more, some of one tile fewer, if that relieves the busiest SM."""
        fewest = ceil_div(problem.tiles, self.tiles)
        per_sm = ctas_on_busiest_sm(fewest * self.cluster, self.cluster, target)
        relieves = ceil_div(problem.tiles * self.cluster, target.sms) < per_sm * self.tiles
        if not relieves or self.cluster > 2 or self.tiles == 1 or not 1 < per_sm <= self.ctas_per_sm:
            return fewest
        return max(fewest, min(per_sm * target.sms // self.cluster, problem.tiles // (self.tiles - 1)))

    def tensor_maps(self, target: Target) -> int:
        """TMA brings x through the ring. For up to 8 tokens, plain loads are faster."""
        return target.has.tma and self.tokens > 8

    def _looks_ahead(self, target: Target) -> bool:
        """Whether registers hold two steps of x."""
        return not self.tensor_maps(target) and self.tokens * self.warps < 512

    def _shared_bytes(self, problem: LinearProblem, target: Target) -> int:
        fragments = self.tiles * self.tokens // 8
        stage = self.tiles * problem.spec.stage_bytes + 128 * self.tokens * self.tensor_maps(target)
        partials = self.warps * fragments * FRAGMENT_BYTES + self.tiles * _EPILOGUE_BYTES
        barriers = 8 * self.warps * self.stages + 32
        return max(self.warps * self.stages * stage, partials) + inbox_bytes(fragments, self.cluster) + barriers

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
        params |= {"tma_x": bool(self.tensor_maps(target)), "look_ahead": self._looks_ahead(target)}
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
        return self.stages * (4 * self.tiles * problem.spec.stage_bytes + 128 * self.tokens)

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        format = problem.spec
        accumulators = self.tiles * self.tokens // (1 if format.wide_promotion_k else 2)
        registers = 40 + accumulators + (12 + format.registers) * self.tiles + self.tokens // 4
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


@dataclass(frozen=True)
class Wgmma(LinearTiling):
    """templates/linear/wgmma.cu.j2"""

    warpgroups: int  # consumers
    tokens: int
    split_k: int = 1
    ctas_per_sm: int = 1
    persistent: bool = False
    most_stages: int = 8

    @property
    def tiles(self) -> int:
        return 4 * self.warpgroups

    def tensor_maps(self, target: Target) -> int:
        return 1 + self.persistent

    def _stage_bytes(self, problem: LinearProblem) -> int:
        return 128 * self.tokens + self.tiles * problem.spec.stage_bytes

    def _output_bytes(self) -> int:
        return 32 * self.tiles * self.tokens if self.persistent else 0

    def _stages(self, problem: LinearProblem, target: Target) -> int:
        room = shared_budget(target, self.ctas_per_sm) - self._output_bytes() - 16 * self.most_stages
        return min(self.most_stages, room // self._stage_bytes(problem))

    def _shared_bytes(self, problem: LinearProblem, target: Target) -> int:
        stages = self._stages(problem, target)
        ring = stages * self._stage_bytes(problem) + self._output_bytes()
        return max(ring, self.tiles * inbox_bytes(self.tokens // 8, self.split_k)) + 16 * stages

    def _registers(self, problem: LinearProblem) -> int:
        """Of a consumer thread."""
        format = problem.spec
        return format.registers + (60 + self.tokens if format.wide_promotion_k else 48 + self.tokens // 2)

    def _moved_registers(self, problem: LinearProblem) -> int:
        """What a consumer thread grows to if it needs the producer's registers, else 0."""
        if self.ctas_per_sm > 1 or self._registers(problem) <= register_budget(self.tiles + 1):
            return 0
        return {2: 232, 3: 160}.get(self.warpgroups, 0)

    def fits(self, problem: LinearProblem, target: Target) -> bool:
        registers = self._moved_registers(problem) or register_budget(self.ctas_per_sm * (self.tiles + 1))
        return (
            self._registers(problem) <= registers
            and self._stages(problem, target) >= 3
            and self._shared_bytes(problem, target) <= shared_budget(target, self.ctas_per_sm)
            and self.split_k <= problem.k_blocks
        )

    def program(self, problem: LinearProblem, target: Target) -> Program:
        registers = self._moved_registers(problem)
        threads = 128 * self.warpgroups + (128 if registers else 32)  # only a whole warpgroup can give up registers
        params = asdict(self) | {"stages": self._stages(problem, target), "registers": registers}
        return self._program(problem, target, params, threads, self._shared_bytes(problem, target), pdl=True)

    def work_tiles(self, problem: LinearProblem, size: int) -> int:
        return ceil_div(size, self.tokens) * ceil_div(problem.tiles, self.tiles) * self.split_k

    def grid(self, problem: LinearProblem, target: Target, size: int) -> int:
        work_tiles = self.work_tiles(problem, size)
        return min(work_tiles, target.sms * self.ctas_per_sm) if self.persistent else work_tiles

    def cost(self, problem: LinearProblem, target: Target, size: int) -> float:
        """About nanoseconds."""
        warpgroups, tokens, split_k = self.warpgroups, self.tokens, self.split_k
        ctas = ctas_on_busiest_sm(self.work_tiles(problem, size), split_k, target)
        together, waves = min(ctas, self.ctas_per_sm), ceil_div(ctas, self.ctas_per_sm)
        # A warpgroup's time per k-block: its MMAs or, for few tokens, its decoding; stalls; its share of loading x.
        per_k_block = max(tokens, 75) + 25 + 45 / (warpgroups * together) + 0.35 * tokens / warpgroups
        if self.persistent:
            per_wave = 1.5 * warpgroups * tokens
        else:
            per_wave = 1000 + warpgroups * tokens * (6.8 if split_k > 1 else 4) + 320 * max(split_k - 2, 0)
        mainloops = ctas * warpgroups * ceil_div(problem.k_blocks, split_k) * per_k_block
        return mainloops + waves * per_wave + 1000 * self.persistent
