"""What an op's trial yields. A trial is the function `compare(device)` in the module named after the op."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Comparison:
    case: str
    native: Callable[[], Tensor]  # runs the gated kernel, whatever the gate says; can be captured in a graph
    portable: Callable[[], Tensor]
    tolerance: float  # of each element's difference, relative to the largest magnitude in its row
    timed: bool = False
