"""What a model fixes about one linear layer."""

from dataclasses import dataclass, replace

from ...quant.formats import TILE_K, TILE_N, Format, ceil_div, check_dtype, check_flag, check_shape, get_format
from ...quant.gated import check_activation, check_gated
from ...quant.inputs import choose_inputs


@dataclass(frozen=True)
class LinearProblem:
    n: int
    k: int
    format: str
    dtype: str = "bf16"
    batch_invariant: bool = False
    input_format: str | None = None
    gated: bool = False  # whether the gate's rows and up's take turns in the packed weight
    activation: str | None = None  # that joins them in the epilogue

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", get_format(self.format, self.k).name)
        check_shape(self.n, self.k, self.spec)
        check_dtype(self.dtype)
        check_flag("batch_invariant", self.batch_invariant)
        choose_inputs(self.spec, self.input_format, False)
        check_gated(self.gated, (self.n, self.k), self.spec.has_block_scales)
        check_activation(self.activation, self.gated)

    @property
    def label(self) -> str:
        """For the names of cache entries."""
        shape = f"{self.n}x{self.k}" + f"-{self.activation or 'gated'}" * self.gated
        return f"{self.format}-{'a8-' if self.input_format else ''}{self.dtype}-{shape}"

    @property
    def outputs(self) -> int:
        """Of each token."""
        return self.n // 2 if self.activation else self.n

    @property
    def ungated(self) -> "LinearProblem":
        """The layer whose tilings it takes, from the rule and from a tuning table alike."""
        return replace(self, gated=False, activation=None) if self.gated else self

    @property
    def plain(self) -> "LinearProblem":
        """The same layer with 16-bit activations."""
        return replace(self, input_format=None) if self.input_format else self

    @property
    def promotion_k(self) -> int:
        """Of its wide kernels."""
        return self.spec.fp8_promotion_k if self.input_format else self.spec.wide_promotion_k

    @property
    def has_plain_operands(self) -> bool:
        """Whether an FP8 MMA can read its weights as they lie."""
        return bool(self.input_format) and self.spec.bits == 8 and self.spec.promotions < 2

    @property
    def transposes(self) -> bool:
        """Whether its tokens are best as wgmma's A operand, as templates/gemm/transposed.cu.j2 explains."""
        return self.has_stage_scales and self.has_plain_operands

    @property
    def has_stage_scales(self) -> bool:
        """Whether its activations have a scale for each stage of k."""
        return bool(self.input_format) and self.spec.has_block_scales

    @property
    def tiles(self) -> int:
        """Weight tiles along N."""
        return ceil_div(self.n, TILE_N)

    @property
    def k_blocks(self) -> int:
        """Weight tiles along K."""
        return ceil_div(self.k, TILE_K)

    @property
    def spec(self) -> Format:
        return get_format(self.format)

    def template_params(self) -> dict[str, object]:
        """What templates/gemm/weights.cu.j2 needs."""
        inputs = {"fp8_inputs": bool(self.input_format), "plain_operands": self.has_plain_operands}
        gating = {"gated": self.gated, "activation": self.activation}
        return {"n": self.n, "k": self.k, "format": self.spec, "dtype": self.dtype, **inputs, **gating}
