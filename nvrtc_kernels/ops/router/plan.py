"""What a model fixes about the kernels in templates/router/, and their arguments."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from ...jit.program import Program
from ...jit.structs import Field, Struct
from ...jit.target import Target
from ...quant.formats import ceil_div, check_dtype
from ..gemm.tiling import FRAGMENT_BYTES, cluster_sizes, inbox_bytes
from ..hardware import require_arithmetic

MAX_EXPERTS, MAX_HIDDEN = 1024, 65536
TOKENS_PER_CTA = 4  # of the kernel for top-k
_LOGITS_WARPS = 8

_LOGITS_OPERANDS = Struct(
    "Operands",
    Field("const uint4*", "x"),
    Field("const uint4*", "weight", "dense, as are the logits"),
    Field("const float*", "float_bias", "either bias may be null"),
    Field("const u16*", "narrow_bias"),
    Field("float*", "logits"),
    Field("i64", "x_stride", "in pieces of 16 bytes"),
    Field("int", "m"),
)
_TOP_K_OPERANDS = Struct(
    "Operands",
    Field("const void*", "logits", "dense, as are the results"),
    Field("const void*", "selection_bias", "may be null"),
    Field("const u8*", "padding", "may be null; a token that it marks gets no experts"),
    Field("int*", "ids"),
    Field("float*", "weights"),
    *(Field("int", name) for name in ("m", "float_logits", "float_bias", "top_k", "is_sigmoid")),
    *(Field("int", name) for name in ("groups", "top_groups", "renormalize")),
    Field("float", "scale"),
)


@dataclass(frozen=True)
class RouterProblem:
    experts: int
    hidden: int
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        if type(self.experts) is not int or not 0 < self.experts <= MAX_EXPERTS:
            raise ValueError(f"a router must have from 1 to {MAX_EXPERTS} experts, not {self.experts!r:.80}")
        if type(self.hidden) is not int or not 0 < self.hidden <= MAX_HIDDEN or self.hidden % 8:
            limits = f"a multiple of 8 from 8 to {MAX_HIDDEN}"
            raise ValueError(f"a router's hidden size must be {limits}, not {self.hidden!r:.80}")
        check_dtype(self.dtype)


class Tile(NamedTuple):
    """The logits of one CTA."""

    tokens: int
    columns: int

    def grid(self, problem: RouterProblem, target: Target, tokens: int) -> int:
        return ceil_div(tokens, self.tokens) * ceil_div(problem.experts, self.columns) * _cluster(problem, target)


def _cluster(problem: RouterProblem, target: Target) -> int:
    """The CTAs that split K. Each keeps more than 1,024 values of it."""
    return max(size for size in cluster_sizes(target) if size == 1 or problem.hidden > 1024 * size)


_NARROW, _WIDE = Tile(16, 8), Tile(32, 32)


def tile_for(problem: RouterProblem, target: Target, tokens: int) -> Tile:
    """Small tiles use more SMs, and large ones read less."""
    return _NARROW if _NARROW.grid(problem, target, tokens) <= 2 * target.sms else _WIDE


def logits_program(problem: RouterProblem, target: Target, tile: Tile) -> Program:
    require_arithmetic(problem.dtype, target)
    fragments, cluster = tile.tokens * tile.columns // 128, _cluster(problem, target)
    return Program(
        name="router_logits",
        label=f"{problem.dtype}-{problem.experts}x{problem.hidden}-m{tile.tokens}",
        template="router/logits.cu.j2",
        params=asdict(problem) | tile._asdict() | {"cluster": cluster},
        target=target,
        arguments=(_LOGITS_OPERANDS,),
        threads=32 * _LOGITS_WARPS,
        shared_bytes=_LOGITS_WARPS * fragments * FRAGMENT_BYTES + inbox_bytes(fragments, cluster) + 16,
        pdl=target.has.pdl,
    )


def top_k_program(problem: RouterProblem, target: Target) -> Program:
    require_arithmetic(problem.dtype, target)
    return Program(
        name="router_top_k",
        label=f"{problem.dtype}-e{problem.experts}",
        template="router/top_k.cu.j2",
        params={"experts": problem.experts, "dtype": problem.dtype},
        target=target,
        arguments=(_TOP_K_OPERANDS,),
        threads=32 * TOKENS_PER_CTA,
        shared_bytes=TOKENS_PER_CTA * 256 * ceil_div(problem.experts, 32),
        pdl=target.has.pdl,
    )


def programs(problem: RouterProblem, target: Target) -> list[Program]:
    return [*(logits_program(problem, target, tile) for tile in (_NARROW, _WIDE)), top_k_program(problem, target)]
