"""What a tuning table may choose for a layer of experts."""

from bisect import bisect_left
from itertools import product

from ...jit.program import Program
from ...jit.target import Target
from ..tuning import Space
from .plan import MAX_TOKENS, MAX_TOP_K, SKINNY_LOAD, Plan, programs, wants_fp8
from .problem import MoeProblem
from .rule import FEW_ROUTES, skinny_candidates, summing_candidates, wide_candidates, wide_tokens
from .tilings import gemms

# The highest mean of routes per expert in each band. Calls of one token have a band of their own.
LOADS = (1 / 8, 1, 3, 5.5, 12, 24, 40, 80, 128, 256, 512)
_ONE_TOKEN = "one token"


def band_of(problem: MoeProblem, tokens: int, top_k: int) -> str:
    """Of one pass. A call that keeps 16 bits asks for the plain problem's."""
    if tokens == 1:
        return _ONE_TOKEN
    index = bisect_left(LOADS, tokens * top_k / problem.experts)
    return _name(problem, LOADS[index]) if index < len(LOADS) else "more routes"  # which no table has


def _name(problem: MoeProblem, load: float) -> str:
    return f"up to {load:g} routes per expert{', FP8' * bool(problem.input_format)}"


class MoeSpace(Space[MoeProblem, Plan]):
    """A batch-invariant layer's candidates all have the rule's split of K."""

    op = "moe"

    @classmethod
    def of(cls, problem: MoeProblem, target: Target) -> list["MoeSpace"]:
        layers = [problem.plain, *[problem] * (wants_fp8(problem, MAX_TOKENS, MAX_TOP_K) and target.has.fp8_mma)]
        return [cls(layer, target) for layer in layers]

    @property
    def label(self) -> str:
        layer = self.problem
        words = [f"{layer.experts} experts {layer.down.label}", layer.activation]
        return ", ".join(words + ["batch-invariant"] * layer.batch_invariant)

    def _loads(self) -> dict[str, float]:
        problem = self.problem
        if problem.input_format:
            return {_name(problem, each): each for each in LOADS if wants_fp8(problem, int(each * problem.experts), 1)}
        return {_ONE_TOKEN: 0, **{_name(problem, load): load for load in LOADS}}

    def bands(self) -> list[str]:
        return list(self._loads())

    def candidates(self, band: str) -> list[Plan]:
        """The rule's thresholds may move, except that light loads keep the skinny kernels, and so their precision."""
        problem, target, load = self.problem, self.target, self._loads()[band]
        layers, invariant, fp8 = gemms(problem), problem.batch_invariant, bool(problem.input_format)
        groups = max(FEW_ROUTES, min(int(load * problem.experts), problem.experts))
        skinny = {8: load <= 12, 16: load > 3 and (invariant or load <= 40), 24: invariant and load >= 12}
        plans = []
        for tokens in (tokens for tokens, serves in skinny.items() if serves and not fp8):
            pairs = product(*(skinny_candidates(gemm, target, tokens, groups) for gemm in layers))
            orders = (False, True) if load <= 1 else (True,)
            plans += [Plan(up, down, sorts) for up, down in pairs for sorts in orders]
        if load <= LOADS[0] and not fp8:
            ups = skinny_candidates(layers[0], target, 8, groups)
            plans = [Plan(up, down, False) for down in summing_candidates(layers[1], target) for up in ups] + plans
        for tokens in wide_tokens(*layers, target) if fp8 or (load > SKINNY_LOAD and not invariant) else ():
            wide = product(*(wide_candidates(gemm, target, tokens) for gemm in layers))
            plans += [Plan(up, down, fp8=fp8) for up, down in wide]
        return plans

    def programs(self, choice: Plan) -> list[Program]:
        return choice.programs(self.problem, self.target)

    def rule_programs(self) -> list[Program]:
        return programs(self.problem, self.target)
