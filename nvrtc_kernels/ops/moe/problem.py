"""What a model fixes about one layer of experts."""

from dataclasses import dataclass, replace

from ...quant.formats import check_experts, check_flag
from ..gemm.problem import LinearProblem

ACTIVATIONS = {"swiglu": 2, "swiglu_oai": 2, "geglu": 2, "relu2": 1}  # rows of w_up for each of the outputs
CLAMPED = ("swiglu", "swiglu_oai")


def rows_per_output(activation: str) -> int:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    return ACTIVATIONS[activation]


def check_limit(limit: float | None, activation: str) -> None:
    if limit is None:
        return
    if isinstance(limit, bool) or not isinstance(limit, int | float):
        raise TypeError(f"limit must be a number or None, not {limit!r}")
    if not 1e-30 < limit < 1e30:
        raise ValueError(f"limit must lie between 1e-30 and 1e30, not {limit}; None clamps nothing")
    if activation not in CLAMPED:
        raise ValueError(f"a limit was given, but only {' and '.join(CLAMPED)} take one, not {activation}")


@dataclass(frozen=True)
class MoeProblem:
    """How many experts each token takes is a run-time argument, and so is not here."""

    experts: int  # on this rank
    hidden: int  # K of w_up and N of w_down
    width: int  # K of w_down; w_up has that many rows, or twice as many if it is gated
    up_format: str
    down_format: str
    activation: str = "swiglu"
    dtype: str = "bf16"
    batch_invariant: bool = False
    input_format: str | None = None  # of both stacks
    limit: float | None = None
    has_bias: bool = False  # whether either stack has one

    def __post_init__(self) -> None:
        check_limit(self.limit, self.activation)
        check_flag("has_bias", self.has_bias)
        check_experts(self.experts)
        _ = self.down, self.up  # they check the other fields

    @property
    def plain(self) -> "MoeProblem":
        """The same layer with 16-bit activations."""
        return replace(self, input_format=None) if self.input_format else self

    @property
    def gated(self) -> bool:
        return rows_per_output(self.activation) == 2

    @property
    def up(self) -> LinearProblem:
        """One expert's first layer."""
        n = self.width * rows_per_output(self.activation)
        return LinearProblem(n, self.hidden, self.up_format, self.dtype, self.batch_invariant, self.input_format)

    @property
    def down(self) -> LinearProblem:
        return LinearProblem(
            self.hidden, self.width, self.down_format, self.dtype, self.batch_invariant, self.input_format
        )
