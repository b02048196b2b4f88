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
    kernel: str = ""  # tells apart the timings of a gate's kernels, each of which must keep up


def largest_error(result: Tensor, expected: Tensor) -> float:
    """Relative to the largest finite magnitude in the row. A NaN on either side is an error of 1e9."""
    result, expected = result.float(), expected.float()
    scale = expected.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    errors = ((result - expected).abs() / scale).masked_fill(result == expected, 0)
    return float(errors.nan_to_num(1e9, 1e9).max())
