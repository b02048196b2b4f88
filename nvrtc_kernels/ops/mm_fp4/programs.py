"""The argument structs of mm_fp4's kernels, and the programs of the two kernels that are no GEMMs."""

from ...jit.program import Program
from ...jit.structs import Field, Struct
from ...jit.target import Target
from .problem import MmFp4Problem, QuantizeProblem

ELEMENTWISE_THREADS = 256

OPERANDS = Struct(
    "Operands",
    Field("const u8*", "a"),
    Field("const u8*", "a_scales"),
    Field("const u8*", "b"),
    Field("const u8*", "b_scales"),
    Field("const float*", "alpha", "this and the next three may be null"),
    Field("const float*", "row_scales"),
    Field("const float*", "float_bias"),
    Field("const u16*", "narrow_bias"),
    Field("u16*", "y"),
    Field("i64", "y_stride"),
    Field("int", "m"),
    Field("int", "alpha_per_token"),
)
_QUANTIZE_OPERANDS = Struct(
    "Operands",
    Field("const u16*", "x"),
    Field("const float*", "scale", "null for 1"),
    Field("uint2*", "codes"),
    Field("u8*", "scales"),
    Field("i64", "x_stride"),
    Field("int", "m"),
    Field("int", "inverse"),
    Field("int", "as_flashinfer", "whether it rounds in the order of that library's exact mode"),
    Field("int", "swizzled"),
)
_WIDEN_OPERANDS = Struct(
    "Operands", Field("const u8*", "a"), Field("const u8*", "a_scales"), Field("uint4*", "wide"), Field("int", "m")
)


def widen_program(problem: MmFp4Problem, target: Target) -> Program:
    return _elementwise("widen", QuantizeProblem(problem.k, "fp16"), target, _WIDEN_OPERANDS)


def quantize_program(problem: QuantizeProblem, target: Target) -> Program:
    return _elementwise("quantize", problem, target, _QUANTIZE_OPERANDS)


def _elementwise(kernel: str, problem: QuantizeProblem, target: Target, operands: Struct) -> Program:
    return Program(
        name=f"fp4_{kernel}",
        label=f"{problem.dtype}-{problem.k}",
        template=f"mm_fp4/{kernel}.cu.j2",
        params=common_params(problem),
        target=target,
        arguments=(operands,),
        threads=ELEMENTWISE_THREADS,
        pdl=target.has.pdl,
    )


def common_params(problem: MmFp4Problem | QuantizeProblem) -> dict[str, object]:
    """The instructions are fp16's whatever the tensors hold, so that Turing serves bf16 too."""
    return {"k": problem.k, "dtype": "fp16", "bf16_tensors": problem.dtype == "bf16"}
