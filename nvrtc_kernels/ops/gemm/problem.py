"""What a model fixes about one linear layer."""

from dataclasses import dataclass

from ...quant.formats import TILE_K, TILE_N, Format, ceil_div, check_dtype, check_flag, check_shape, get_format


@dataclass(frozen=True)
class LinearProblem:
    n: int
    k: int
    format: str
    dtype: str = "bf16"
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", get_format(self.format, self.k).name)
        check_shape(self.n, self.k, self.spec)
        check_dtype(self.dtype)
        check_flag("batch_invariant", self.batch_invariant)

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
        return {"n": self.n, "k": self.k, "format": self.spec, "dtype": self.dtype}
