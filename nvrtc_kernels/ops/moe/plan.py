"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from dataclasses import dataclass, replace
from functools import lru_cache

from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..gemm.fp8 import FEW_ROWS
from ..gemm.quantizer import Quantizer
from ..gemm.tiling import cheapest
from ..hardware import require_arithmetic
from .problem import MoeProblem
from .programs import route_program, sum_program
from .rule import FEW_ROUTES, skinny_candidates, summing_candidates, wide_candidates, wide_tokens
from .tilings import Gemm, MoeTiling, Skinny, Summing, gemms

SKINNY_LOAD = 12.0  # the highest mean of routes per expert that the skinny kernels serve
MAX_TOP_K = 1024
MAX_TOKENS = 2**24
MAX_SPAN = 2**34  # elements of a GEMM's input in one pass: its rows have 32-bit offsets, in pieces of 16 bytes


@dataclass(frozen=True)
class Plan:
    """The kernels of one call: the sort into groups, the two GEMMs, and the weighted sum."""

    up: MoeTiling
    down: MoeTiling
    sorts: bool = True  # if not, each route is a group of its own
    fp8: bool = False  # whether both GEMMs take FP8 activations

    @property
    def tokens(self) -> int:
        """The most routes of a group."""
        return self.up.tokens

    @property
    def floats(self) -> bool:
        """Whether the experts' outputs reach the sum in fp32."""
        return isinstance(self.down, Skinny)

    @property
    def sums_in_gemm(self) -> bool:
        return isinstance(self.down, Summing)

    def most_groups(self, experts: int, routes: int) -> int:
        touched = min(experts, routes)
        return touched + (routes - touched) // self.tokens if self.sorts else routes

    def gemms(self, problem: MoeProblem) -> tuple[Gemm, Gemm]:
        return gemms(problem if self.fp8 else problem.plain)

    def quantizers(self, problem: MoeProblem) -> tuple[Quantizer | None, Quantizer | None]:
        """The kernels that come before each GEMM."""
        if not self.fp8:
            return None, None
        is_fused = self.up.quantizes(gemms(problem)[0])
        return Quantizer.of(problem.up), None if is_fused else Quantizer.of(problem.down)

    def programs(self, problem: MoeProblem, target: Target) -> list[Program]:
        """In the order of their launches."""
        found = [route_program(problem.experts, target)] if self.sorts else []
        for quantizer, tiling, gemm in zip(
            self.quantizers(problem), (self.up, self.down), self.gemms(problem), strict=True
        ):
            found += [quantizer.program(target)] if quantizer else []
            found.append(tiling.program(gemm, target))
        return found if self.sums_in_gemm else [*found, sum_program(problem, target, self.floats)]


def tokens_per_pass(problem: MoeProblem, tokens: int, top_k: int) -> int:
    """A long call goes through in equal passes, which bounds its workspace. Each still gives experts many routes."""
    if tokens > MAX_TOKENS:
        raise ValueError(f"x has {tokens} tokens; the limit is {MAX_TOKENS}")
    most_routes = min(max(512 * problem.experts, 2**16), 2**20)  # the kernels' division by top_k is exact up to there
    most_routes = min(most_routes, MAX_SPAN // max(problem.hidden, problem.width))
    return ceil_div(tokens, ceil_div(tokens, most_routes // top_k))


def wants_fp8(problem: MoeProblem, tokens: int, top_k: int) -> bool:
    """On the CPU, and on a GPU that has FP8 MMAs. Only many routes repay the quantisers, and four bits need more."""
    if not problem.input_format or problem.batch_invariant or tokens <= FEW_ROWS:
        return False
    least_load = 40 if problem.up.spec.bits == problem.down.spec.bits == 8 else 128
    return tokens * top_k > least_load * problem.experts


def choose_plan(problem: MoeProblem, target: Target, tokens: int, top_k: int) -> Plan:
    """The host never sees the ids, so the mean number of routes per expert decides.

    A call that keeps 16 bits asks for the plain problem's.
    """
    load = tokens * top_k / problem.experts
    if problem.input_format:
        return _for_load(_wide_plans(problem, target), load)
    few, by_load = _plans(problem, target)
    if tokens == 1 or load <= 1 / 8:  # routes rarely share an expert, so sorting them would cost more than it saves
        return few if tokens * top_k <= 3 * FEW_ROUTES // 2 else replace(by_load[0][1], sorts=False)
    return _for_load(by_load, load)


def _for_load(by_load: list[tuple[float, Plan]], load: float) -> Plan:
    return next((plan for most, plan in by_load if load <= most), by_load[-1][1])


@lru_cache(maxsize=1024)
def _wide_plans(problem: MoeProblem, target: Target) -> list[tuple[float, Plan]]:
    up, down = gemms(problem)

    def wide(tokens: int) -> Plan:
        first, second = (cheapest(wide_candidates(g, target, tokens), g, target, problem.experts) for g in (up, down))
        return Plan(first, second, fp8=bool(problem.input_format))

    return [(tokens * 7 / 8, wide(tokens)) for tokens in wide_tokens(up, down, target)]


@lru_cache(maxsize=1024)
def _plans(problem: MoeProblem, target: Target) -> tuple[Plan, list[tuple[float, Plan]]]:
    """The plan for a few routes; then the others, each with the highest mean of routes per expert that it serves."""
    require_arithmetic(problem.dtype, target)
    up, down = gemms(problem)

    def skinny(tokens: int, groups: int) -> Plan:
        first, second = (cheapest(skinny_candidates(g, target, tokens, groups), g, target, groups) for g in (up, down))
        return Plan(first, second)

    experts = problem.experts
    by_load = [(5.5, skinny(8, max(FEW_ROUTES, experts // 4))), (SKINNY_LOAD, skinny(16, experts))]
    if problem.batch_invariant:
        by_load.append((24.0, skinny(24, experts)))
    else:
        by_load += _wide_plans(problem, target)
    few = skinny(8, FEW_ROUTES)
    return Plan(few.up, next(iter(summing_candidates(down, target)), few.down), sorts=False), by_load


def all_plans(problem: MoeProblem, target: Target) -> list[Plan]:
    """Those for 16 bits are always among them: few tokens may choose few experts often, and a gate may stay shut."""
    few, by_load = _plans(problem.plain, target)
    if wants_fp8(problem, MAX_TOKENS, MAX_TOP_K) and target.has.fp8_mma:
        by_load = by_load + _wide_plans(problem, target)
    return [few, *(plan for _, plan in by_load)]


def programs(problem: MoeProblem, target: Target) -> list[Program]:
    """Every kernel that any call can ask for."""
    found: list[Program] = []
    for plan in all_plans(problem, target):
        found += [program for program in plan.programs(problem, target) if program not in found]
    return found
