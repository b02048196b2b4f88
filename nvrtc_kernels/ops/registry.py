"""Every op that prewarm can build. An op joins prewarm and specs through one line of OPS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..jit.program import Program
from ..jit.target import Target
from .custom import problem as custom
from .linear import plan as linear
from .linear.problem import LinearProblem


@dataclass(frozen=True)
class Op:
    # A frozen dataclass that checks its own fields. For a model, prewarm fills those that a layer or an option names.
    problem: type
    programs: Callable[[Any, Target], list[Program]]


OPS = {
    "linear": Op(LinearProblem, linear.programs),
    "custom": Op(custom.CustomProblem, custom.programs),
}
