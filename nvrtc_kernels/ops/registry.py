"""Every op that prewarm can build. An op joins specs through one line of OPS, and models through warmup/problems.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..jit.program import Program
from ..jit.table import Table
from ..jit.target import Target
from .attention import plan as attention
from .attention.problem import AttentionProblem, MergeProblem
from .attention.space import AttentionSpace
from .custom import problem as custom
from .gemm import tma
from .gemm.problem import LinearProblem
from .linear import plan as linear
from .linear.space import LinearSpace
from .mm_fp4 import plan as mm_fp4
from .mm_fp4.problem import MmFp4Problem, QuantizeProblem
from .moe import plan as moe
from .moe.problem import MoeProblem
from .moe.space import MoeSpace
from .router import plan as router
from .rowwise import plan as rowwise
from .tuning import Space, Tuned, look_up


@dataclass(frozen=True)
class Op:
    problem: type  # a frozen dataclass that checks its own fields
    programs: Callable[[Any, Target], list[Program]]
    space: type[Space[Any, Any]] | None = None  # if it can be tuned
    follows_tma_gate: bool = False

    def targets(self, target: Target) -> list[Target]:
        """All that its plans on this GPU may be for."""
        return tma.variants(target) if self.follows_tma_gate else [target]

    def all_programs(self, problem: Any, target: Target) -> list[Program]:
        """A gate may open after prewarm."""
        return [program for each in self.targets(target) for program in self.programs(problem, each)]

    def spaces(self, problem: Any, target: Target) -> Sequence[Space[Any, Any]]:
        return self.space.of(problem, target) if self.space else ()

    def look_up(self, problem: Any, table: Table) -> Tuned[Any]:
        """Whether the gate was open or shut when the layer was tuned."""
        found = (look_up(self.spaces(problem, target), table) for target in self.targets(table.target))
        return min(found, key=lambda tuned: len(tuned.faults))


OPS = {
    "linear": Op(LinearProblem, linear.programs, LinearSpace, follows_tma_gate=True),
    "moe": Op(MoeProblem, moe.programs, MoeSpace, follows_tma_gate=True),
    "attention": Op(AttentionProblem, attention.programs_with_append, AttentionSpace),
    "merge_state": Op(MergeProblem, attention.merge_programs),
    "mm_fp4": Op(MmFp4Problem, mm_fp4.programs),
    "fp4_quantize": Op(QuantizeProblem, mm_fp4.quantize_programs, follows_tma_gate=True),
    "custom": Op(custom.CustomProblem, custom.programs),
    "rms_norm": Op(rowwise.NormProblem, rowwise.programs, follows_tma_gate=True),
    "gated_activation": Op(rowwise.ActivationProblem, rowwise.activation_programs, follows_tma_gate=True),
    "rotary": Op(rowwise.RotaryProblem, rowwise.rotary_programs, follows_tma_gate=True),
    "router": Op(router.RouterProblem, router.programs, follows_tma_gate=True),
}
