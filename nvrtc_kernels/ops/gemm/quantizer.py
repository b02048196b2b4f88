"""The kernel that turns a GEMM's activations into FP8: templates/gemm/quantize.cu.j2."""

from dataclasses import dataclass

from ...jit.program import Program
from ...jit.structs import Field, Struct
from ...jit.target import Target
from ...quant.formats import ceil_div
from ...quant.inputs import FP8_STAGE
from .problem import LinearProblem

_OPERANDS = Struct(
    "Operands",
    Field("const u16*", "x", "its rows are 16-byte aligned"),
    Field("uint4*", "quantized"),
    Field("const float*", "input_scale", "which holds 0 if there is none"),
    Field("i64", "x_stride"),
    Field("int", "m"),
)


@dataclass(frozen=True)
class Quantizer:
    """Layers with the same K and the same kind of scales share one."""

    k: int
    dtype: str
    stage_scales: bool

    @classmethod
    def of(cls, layer: LinearProblem) -> "Quantizer":
        return cls(layer.k, layer.dtype, layer.has_stage_scales)

    @property
    def _token_threads(self) -> int:
        """Each takes about 32 values."""
        return min(512, 32 * ceil_div(self.k, 1024))

    @property
    def _threads(self) -> int:
        return 128 if self._token_threads == 32 else self._token_threads

    def bytes(self, tokens: int) -> int:
        """Of its result."""
        scales = ceil_div(self.k, FP8_STAGE) if self.stage_scales else 1
        return tokens * self.k + 4 * scales * (tokens + 15 & -16) + 127 & -128

    def grid(self, tokens: int) -> int:
        return ceil_div(tokens, self._threads // self._token_threads)

    def program(self, target: Target) -> Program:
        params = {"k": self.k, "dtype": self.dtype, "stage_scales": self.stage_scales}
        return Program(
            name="fp8_quantize",
            label=f"{self.dtype}-{self.k}-{'stage' if self.stage_scales else 'token'}",
            template="gemm/quantize.cu.j2",
            params=params | {"token_threads": self._token_threads},
            target=target,
            arguments=(_OPERANDS,),
            threads=self._threads,
            shared_bytes=0 if self.stage_scales else 64,
            pdl=target.has.pdl,
        )
