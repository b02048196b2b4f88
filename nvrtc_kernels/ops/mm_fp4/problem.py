"""What a model fixes about a product of four-bit operands, and about quantising its input."""

from dataclasses import dataclass

from ...quant.formats import FORMATS, MAX_DIM, TILE_N, ceil_div, check_dtype, check_flag, check_shape

K_TILE = 256  # the values of k in one stage of the kernels' rings


@dataclass(frozen=True)
class MmFp4Problem:
    n: int
    k: int
    dtype: str = "bf16"  # of the output
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        check_shape(self.n, self.k, FORMATS["nvfp4"])
        check_dtype(self.dtype)
        check_flag("batch_invariant", self.batch_invariant)

    @property
    def tiles(self) -> int:
        return ceil_div(self.n, TILE_N)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, K_TILE)


@dataclass(frozen=True)
class QuantizeProblem:
    k: int
    dtype: str = "bf16"  # of the input

    def __post_init__(self) -> None:
        if type(self.k) is not int or not 0 < self.k <= MAX_DIM or self.k % 16:
            raise ValueError(f"K must be a multiple of 16 from 16 to {MAX_DIM}, not {self.k!r}")
        check_dtype(self.dtype)
