"""What a model fixes about one linear layer."""

from dataclasses import dataclass

from ...quant.formats import DTYPES, TILE_K, TILE_N, ceil_div, check_shape, get_format


@dataclass(frozen=True)
class LinearProblem:
    n: int
    k: int
    format: str
    dtype: str = "bf16"
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        check_shape(self.n, self.k, get_format(self.format))
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if not isinstance(self.batch_invariant, bool):
            raise TypeError(f"batch_invariant must be a bool, not {self.batch_invariant!r}")

    @property
    def tiles(self) -> int:
        """Weight tiles along N."""
        return ceil_div(self.n, TILE_N)

    @property
    def chunks(self) -> int:
        """Weight tiles along K."""
        return ceil_div(self.k, TILE_K)

    @property
    def tile_bytes(self) -> int:
        return get_format(self.format).tile_bytes
