"""What a model fixes about the kernels in templates/rowwise/, and their arguments."""

from dataclasses import dataclass

from ...jit.program import Program
from ...jit.structs import Field, Struct
from ...jit.target import Target
from ...quant.formats import ceil_div, check_dtype
from ..gemm.problem import LinearProblem
from ..hardware import require_arithmetic

MAX_WIDTH, MAX_HEAD_DIM = 32768, 256
_NARROW_THREADS = 128  # of a CTA that takes several rows

_OPERANDS = Struct(
    "Operands",
    Field("const uint4*", "x"),
    Field("const uint4*", "residual", "may be null"),
    Field("const uint4*", "weight"),
    Field("uint4*", "y", "dense, as is `total`"),
    Field("uint4*", "total"),
    Field("const float*", "input_scale", "for an FP8 y; it holds 0 if there is none"),
    Field("i64", "x_stride", "both strides are in pieces of 16 bytes"),
    Field("i64", "residual_stride"),
    Field("int", "m"),
    Field("int", "float_weight", "whether the weight is fp32 rather than 16-bit"),
    Field("float", "eps"),
    Field("float", "weight_offset"),
)
_ACTIVATION_OPERANDS = Struct(
    "Operands",
    Field("const uint4*", "inputs", "the gate and up", shape=(2,)),
    Field("i64", "strides", "in pieces of 16 bytes", shape=(2,)),
    Field("uint4*", "y", "dense"),
    Field("u32", "pieces", "in a row of y"),
    Field("u32", "m"),
    Field("int", "is_gelu"),
)
_CACHE = Struct(
    "Cache",
    Field("u8*", "data"),
    Field("i64", "page", "the three strides are in bytes"),
    Field("i64", "token"),
    Field("i64", "head"),
)
_ROTARY_OPERANDS = Struct(
    "Operands",
    Field("const u16*", "inputs", "q, k and v; a token's heads are dense", shape=(3,)),
    Field("i64", "input_strides", "between tokens, in elements", shape=(3,)),
    Field("uint4*", "outputs", "q, and k if there is no cache; dense", shape=(2,)),
    Field("const u8*", "weights", "of q's and k's norms, or null", shape=(2,)),
    Field("const u8*", "table", "for each position, the cosines and then the sines"),
    Field("const u8*", "sines", "if not null, this and the table each have an entry for every column"),
    Field("const i64*", "positions", "null if the tables have a row for each token"),
    Field("i64", "positions_in_table"),
    Field("const i64*", "slots", "null without a cache"),
    Field(_CACHE, "caches", shape=(2,)),
    Field("const float*", "scales", "of an FP8 cache, or null", shape=(2,)),
    Field("u32", "slots_in_cache"),
    Field("u32", "page_size"),
    Field("int", "slot_count", "later tokens are not stored"),
    *(Field("int", name) for name in ("tokens", "heads", "kv_heads", "rotary_dim", "interleaved")),
    Field("int", "float_table"),
    Field("int", "float_weights"),
    Field("float", "eps"),
    Field("float", "weight_offset"),
)


@dataclass(frozen=True)
class NormProblem:
    k: int
    dtype: str = "bf16"
    fp8: str | None = None  # if it quantises for a GEMM, what has a scale: each "token", or each "stage" of k

    def __post_init__(self) -> None:
        if type(self.k) is not int or not 0 < self.k <= MAX_WIDTH or self.k % 8:
            raise ValueError(f"a norm's width must be a multiple of 8 from 8 to {MAX_WIDTH}, not {self.k!r:.80}")
        if self.fp8 not in (None, "token", "stage") or (self.fp8 and self.k % 16):
            raise ValueError(f"a norm of {self.k} has no FP8 form {self.fp8!r:.80}")
        check_dtype(self.dtype)

    @classmethod
    def before(cls, layer: LinearProblem) -> "NormProblem":
        """The one that does the work of this layer's quantiser."""
        return cls(layer.k, layer.dtype, "stage" if layer.has_stage_scales else "token")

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
    params = {"k": problem.k, "dtype": problem.dtype, "row_threads": problem.row_threads, "fp8": problem.fp8}
    label, threads = (
        f"{problem.dtype}-{problem.k}" + f"-{problem.fp8}" * bool(problem.fp8),
        problem.row_threads * problem.rows_per_cta,
    )
    template = "rowwise/rms_norm.cu.j2"
    return [Program("rms_norm", label, template, params, target, (_OPERANDS,), threads, 256, target.has.pdl)]


@dataclass(frozen=True)
class ActivationProblem:
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        check_dtype(self.dtype)


def activation_programs(problem: ActivationProblem, target: Target) -> list[Program]:
    require_arithmetic(problem.dtype, target)
    params, template, arguments = {"dtype": problem.dtype}, "rowwise/activation.cu.j2", (_ACTIVATION_OPERANDS,)
    return [Program("gated_activation", problem.dtype, template, params, target, arguments, 256, 0, target.has.pdl)]


@dataclass(frozen=True)
class RotaryProblem:
    head_dim: int
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        if type(self.head_dim) is not int or not 0 < self.head_dim <= MAX_HEAD_DIM or self.head_dim % 16:
            limits = f"a multiple of 16 from 16 to {MAX_HEAD_DIM}"
            raise ValueError(f"the head dim of rotary must be {limits}, not {self.head_dim!r:.80}")
        check_dtype(self.dtype)

    @property
    def lanes(self) -> int:
        """That take one head."""
        return 1 << (self.head_dim // 8 - 1).bit_length()


def rotary_programs(problem: RotaryProblem, target: Target) -> list[Program]:
    require_arithmetic(problem.dtype, target)
    params = {"head_dim": problem.head_dim, "dtype": problem.dtype, "lanes": problem.lanes}
    label, template = f"{problem.dtype}-d{problem.head_dim}", "rowwise/rotary.cu.j2"
    return [Program("rotary", label, template, params, target, (_ROTARY_OPERANDS,), _NARROW_THREADS, 0, target.has.pdl)]
