"""When a weight that was packed for FP8 activations gets them."""

from ...jit.gate import Gate
from ...jit.program import Program
from ...jit.target import SHARED_BYTES, Target
from .problem import LinearProblem
from .quantizer import Quantizer

FEW_ROWS = 32  # such calls wait for memory, so they keep 16 bits
_FEW_ROWS_OF_FOUR_BITS = 128  # decoding to FP8 costs more, which only more rows repay


def most_plain_rows(layer: LinearProblem) -> int:
    return FEW_ROWS if layer.spec.bits == 8 else _FEW_ROWS_OF_FOUR_BITS


def wants_fp8(layer: LinearProblem, rows: int) -> bool:
    """On the CPU, and on a GPU that has FP8 MMAs."""
    return bool(layer.input_format) and not layer.batch_invariant and rows > most_plain_rows(layer)


def _sample(target: Target) -> list[Program]:
    """A verdict holds while the quantiser and the part that all tiled kernels multiply with stay the same."""
    layer = LinearProblem(4096, 4096, "fp8_block", input_format="fp8")
    params = layer.template_params()
    return [Quantizer.of(layer).program(target), Program("sample", "", "gemm/tiled_step.cu.j2", params, target, (), 0)]


GATE = Gate(
    "fp8",
    tuple(arch for arch in SHARED_BYTES if (has := Target(arch, 1, SHARED_BYTES[arch]).has).fp8_mma and not has.wgmma),
    _sample,
)


def has_fp8(target: Target, gate_is_open: bool) -> bool:
    return target.has.fp8_mma and (gate_is_open or not GATE.applies(target))


def admits_fp8(target: Target, device: int) -> bool:
    """Says once why a GPU that has FP8 MMAs keeps 16 bits."""
    return has_fp8(target, GATE.applies(target) and GATE.admits(device))
