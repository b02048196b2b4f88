"""What a model fixes about a norm, and its kernel: templates/rowwise/rms_norm.cu.j2."""

from dataclasses import dataclass

from ...jit.program import Program
from ...jit.structs import Field, Struct
from ...jit.target import Target
from ...quant.formats import ceil_div, check_dtype
from ..hardware import require_arithmetic

MAX_WIDTH = 32768
_NARROW_THREADS = 128  # of a CTA that takes several rows

_OPERANDS = Struct(
    "Operands",
    Field("const uint4*", "x"),
    Field("const uint4*", "residual", "may be null"),
    Field("const uint4*", "weight"),
    Field("uint4*", "y", "dense, as is `total`"),
    Field("uint4*", "total"),
    Field("i64", "x_stride", "both strides are in pieces of 16 bytes"),
    Field("i64", "residual_stride"),
    Field("int", "m"),
    Field("int", "float_weight", "whether the weight is fp32 rather than 16-bit"),
    Field("float", "eps"),
    Field("float", "weight_offset"),
)


@dataclass(frozen=True)
class NormProblem:
    k: int
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        if type(self.k) is not int or not 0 < self.k <= MAX_WIDTH or self.k % 8:
            raise ValueError(f"a norm's width must be a multiple of 8 from 8 to {MAX_WIDTH}, not {self.k!r:.80}")
        check_dtype(self.dtype)

    @property
    def row_threads(self) -> int:
        """Up to a warp, a power of two. Past that, each takes about 16 values."""
        if self.k <= 256:
            return 1 << (self.k // 8 - 1).bit_length()
        return min(32 * ceil_div(self.k, 512), 1024)

    @property
    def rows_per_cta(self) -> int:
        return _NARROW_THREADS // self.row_threads if self.row_threads <= 32 else 1


def programs(problem: NormProblem, target: Target) -> list[Program]:
    require_arithmetic(problem.dtype, target)
    params = {"k": problem.k, "dtype": problem.dtype, "row_threads": problem.row_threads}
    label, threads = f"{problem.dtype}-{problem.k}", problem.row_threads * problem.rows_per_cta
    template = "rowwise/rms_norm.cu.j2"
    return [Program("rms_norm", label, template, params, target, (_OPERANDS,), threads, 128, target.has.pdl)]
