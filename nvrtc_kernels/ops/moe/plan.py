"""Problem and target -> the layer's kernels. Pure, so prewarm and serving cannot disagree."""

from dataclasses import dataclass
from functools import lru_cache

from ...errors import UnsupportedError
from ...jit.program import Program
from ...jit.target import Target
from ...quant.formats import ceil_div
from ..linear.tilings import is_hopper
from .problem import MoeProblem
from .rules import skinny_tiling, tiled_tiling, wgmma_tiling, wide_tokens
from .tilings import Skinny, Tiling, Wgmma, gemms, route_program, sum_program

MAX_TOP_K = 1024
MAX_TOKENS = 2**24
MAX_SPAN = 2**34  # elements of a GEMM's input in one pass: its rows have 32-bit offsets, in pieces of 16 bytes


@dataclass(frozen=True)
class Plan:
    """The kernels of one call: the sort into groups, the two GEMMs, and the weighted sum."""

    up: Tiling
    down: Tiling
    sorts: bool = True  # if not, each route is a group of its own

    @property
    def tokens(self) -> int:
        """The most routes of a group."""
        return self.up.tokens

    @property
    def step(self) -> int:
        """An expert's routes are spread over its groups in multiples of this."""
        if isinstance(self.up, Skinny):
            return self.tokens
        return self.up.step if isinstance(self.up, Wgmma) else 32

    @property
    def floats(self) -> bool:
        """Whether the experts' outputs reach the sum in fp32."""
        return isinstance(self.down, Skinny)

    def most_groups(self, experts: int, routes: int) -> int:
        touched = min(experts, routes)
        return touched + (routes - touched) // self.tokens if self.sorts else routes

    def programs(self, problem: MoeProblem, target: Target) -> list[Program]:
        """In the order of their launches."""
        up, down = gemms(problem)
        first = [route_program(problem.experts, target)] if self.sorts else []
        last = sum_program(problem, target, self.floats)
        return [*first, self.up.program(up, target), self.down.program(down, target), last]


def tokens_per_pass(problem: MoeProblem, tokens: int, top_k: int) -> int:
    """A long call goes through in equal passes, which bounds its workspace. Each still gives experts many routes."""
    if tokens > MAX_TOKENS:
        raise ValueError(f"x has {tokens} tokens; the limit is {MAX_TOKENS}")
    most_routes = min(max(512 * problem.experts, 2**16), 2**20)  # the kernels' division by top_k is exact up to there
    most_routes = min(most_routes, MAX_SPAN // max(problem.hidden, problem.width))
    return ceil_div(tokens, ceil_div(tokens, most_routes // top_k))


def choose_plan(problem: MoeProblem, target: Target, tokens: int, top_k: int) -> Plan:
    """The host never sees the ids, so the mean number of routes per expert decides."""
    (_, unsorted), *others = _plans(problem, target)
    load = tokens * top_k / problem.experts
    if tokens == 1 or load <= 1 / 8:
        return unsorted
    return next((plan for most, plan in others if load <= most), others[-1][1])


@lru_cache(maxsize=1024)
def _plans(problem: MoeProblem, target: Target) -> list[tuple[float, Plan]]:
    """Each with the most routes per expert that it serves."""
    if problem.dtype == "bf16" and target.capability < 80:
        raise UnsupportedError(f"{target.arch} has no bf16 arithmetic; use fp16 (dtype=torch.float16, or --dtype fp16)")
    up, down = gemms(problem)
    plans = [(0.0, Plan(skinny_tiling(up, target, 8, few=True), skinny_tiling(down, target, 8, few=True), False))]
    for most, tokens in ((4.0, 8), (12.0, 16), (20.0, 24)):
        plans.append((most, Plan(skinny_tiling(up, target, tokens), skinny_tiling(down, target, tokens))))
    if not problem.batch_invariant:
        rule = wgmma_tiling if is_hopper(target) else tiled_tiling
        for tokens in wide_tokens(up, down, target):
            plans.append((tokens * 7 / 8, Plan(rule(up, target, tokens), rule(down, target, tokens))))
    return plans


def all_plans(problem: MoeProblem, target: Target) -> list[Plan]:
    return [plan for _, plan in _plans(problem, target)]


def programs(problem: MoeProblem, target: Target) -> list[Program]:
    """Every kernel that any call can ask for."""
    found: list[Program] = []
    for plan in all_plans(problem, target):
        found += [program for program in plan.programs(problem, target) if program not in found]
    return found
