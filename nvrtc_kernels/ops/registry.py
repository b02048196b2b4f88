"""Every op that prewarm can build. An op joins specs through one line of OPS, and models through warmup/problems.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..jit.program import Program
from ..jit.target import Target
from .attention import plan as attention
from .attention.problem import AttentionProblem, MergeProblem
from .attention.space import AttentionSpace
from .custom import problem as custom
from .gemm.problem import LinearProblem
from .linear import plan as linear
from .linear.space import LinearSpace
from .mm_fp4 import plan as mm_fp4
from .mm_fp4.problem import MmFp4Problem, QuantizeProblem
from .moe import plan as moe
from .moe.problem import MoeProblem
from .moe.space import MoeSpace
from .tuning import Space


@dataclass(frozen=True)
class Op:
    problem: type  # a frozen dataclass that checks its own fields
    programs: Callable[[Any, Target], list[Program]]
    space: type[Space[Any, Any]] | None = None  # if it can be tuned

    def spaces(self, problem: Any, target: Target) -> Sequence[Space[Any, Any]]:
        return self.space.of(problem, target) if self.space else ()


OPS = {
    "linear": Op(LinearProblem, linear.programs, LinearSpace),
    "moe": Op(MoeProblem, moe.programs, MoeSpace),
    "attention": Op(AttentionProblem, attention.programs, AttentionSpace),
    "merge_state": Op(MergeProblem, attention.merge_programs),
    "mm_fp4": Op(MmFp4Problem, mm_fp4.programs),
    "fp4_quantize": Op(QuantizeProblem, mm_fp4.quantize_programs),
    "custom": Op(custom.CustomProblem, custom.programs),
}
