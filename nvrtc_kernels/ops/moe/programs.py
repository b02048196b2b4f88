"""The argument structs of the experts' kernels, and the programs of the two kernels that are no GEMMs."""

from ...jit.program import Program
from ...jit.structs import Field, Struct
from ...jit.target import Target
from ...quant.formats import ceil_div
from .problem import MoeProblem

_ROUTE_THREADS = 512
_SUM_THREADS = 128

_CHOICES = Field(
    Struct(
        "Choices", Field("const void*", "ids"), Field("int", "wide", "the ids have 64 bits"), Field("int", "experts")
    ),
    "choices",
)
_ROUTE_OPERANDS = Struct(
    "Operands",
    _CHOICES,
    Field("Group*", "groups"),
    Field("int*", "routes", "[group][tokens]"),
    Field("int", "count", "of routes"),
    Field("int", "most_groups"),
    Field("int", "tokens", "the most routes of a group"),
    Field("int", "step", "an expert's several groups are multiples of this"),
)
GEMM_OPERANDS = Struct(
    "Operands",
    _CHOICES,
    Field("const u8*", "tiles"),
    Field("const float*", "scales"),
    Field("const float*", "float_bias", "[expert][row]; one or both of these two are null"),
    Field("const u16*", "narrow_bias"),
    Field("const uint4*", "x"),
    Field("void*", "y", "a row for each route"),
    Field("const volatile u64*", "groups", "null if each route is a group of its own"),
    Field("const volatile int*", "routes"),
    Field("int", "most_groups"),
    Field("u32", "x_stride", "in pieces of 16 bytes"),
    Field("u32", "reciprocal", "2^31 / top_k, rounded up"),
    Field("int", "x_rows"),
    Field("int", "y_rows"),
)
_WEIGHTS = (
    Field("const volatile float*", "float_weights", "one of these two is null"),
    Field("const volatile u16*", "narrow_weights"),
)
_SUM_OPERANDS = Struct(
    "Operands",
    _CHOICES,
    *_WEIGHTS,
    Field("const uint4*", "outputs"),
    Field("u16*", "y"),
    Field("i64", "y_stride"),
    Field("int", "top_k"),
)
SUM = Struct(
    "Sum",
    *_WEIGHTS,
    Field("i64", "y_stride"),
    Field("int", "top_k"),
)


def route_program(experts: int, target: Target) -> Program:
    threads = _ROUTE_THREADS if experts <= _ROUTE_THREADS else 2 * _ROUTE_THREADS
    each = ceil_div(experts, threads)
    shared_bytes = 12 * each * threads + 128
    return moe_program("route", f"e{each * threads}", target, {"each": each}, _ROUTE_OPERANDS, threads, shared_bytes)


def sum_grid(problem: MoeProblem, tokens: int, floats: bool) -> int:
    return tokens * ceil_div(problem.hidden, _SUM_THREADS * (4 if floats else 8))


def sum_program(problem: MoeProblem, target: Target, floats: bool) -> Program:
    label = f"{'fp32' if floats else problem.dtype}-{problem.dtype}-{problem.hidden}"
    params = {"hidden": problem.hidden, "dtype": problem.dtype, "floats": floats}
    return moe_program("sum", label, target, params, _SUM_OPERANDS, _SUM_THREADS, 0)


def moe_program(
    kernel: str, label: str, target: Target, params: dict[str, object], operands: Struct, threads: int, shared: int
) -> Program:
    return Program(
        name=f"moe_{kernel}",
        label=label,
        template=f"moe/{kernel}.cu.j2",
        params=params,
        target=target,
        arguments=(operands,),
        threads=threads,
        shared_bytes=shared,
        pdl=target.has.pdl,
    )
