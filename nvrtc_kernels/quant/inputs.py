"""The activation formats: what a weight's activations are when they meet the MMA. Imports no torch."""

from dataclasses import dataclass

from ..errors import UnsupportedError
from .formats import FORMATS, Format

FP8 = "fp8"
FP8_STAGE = 128  # the values of k that FP8 activations are laid out in, and that share a scale for block weights


@dataclass(frozen=True)
class InputFormat:
    """It selects the weight's packed layout, in packed.py, and the quantiser and the kernels, in ops/."""

    name: str | None  # as pack_weight takes it
    op_format: str = "{}"  # what the torch ops are told, given the weight's format
    has_input_scale: bool = False  # a calibrated scale for the whole tensor, which is the last of the packed scales
    rows_hold_input_scale: bool = False  # whether the rows' scales are multiplied by it


SIXTEEN_BITS = InputFormat(None)
NVFP4_INPUTS = InputFormat("nvfp4", "w4a4", has_input_scale=True, rows_hold_input_scale=True)
FP8_INPUTS = InputFormat(FP8, "{}+fp8")
STATIC_FP8_INPUTS = InputFormat(FP8, "{}+fp8", has_input_scale=True)


def check_input_format(input_format: object) -> None:
    if input_format not in (FP8, None):
        raise ValueError(f'input_format must be "fp8" or None, not {input_format!r}')


def choose_inputs(weight: Format, input_format: object, has_input_scale: bool) -> InputFormat:
    """What pack_weight's arguments ask for."""
    if input_format is None and not has_input_scale:
        return SIXTEEN_BITS
    if input_format is None:
        if weight.name != "nvfp4":
            fp8 = ', or add input_format="fp8"' if weight.takes_fp8 and not weight.has_block_scales else ""
            raise UnsupportedError(
                f"input_scale asks for {weight.name} activations, but alone it selects only nvfp4 ones; "
                f"omit it to use 16 bits{fp8}"
            )
        return NVFP4_INPUTS
    check_input_format(input_format)
    if not weight.takes_fp8:
        served = ", ".join(dict.fromkeys(each.family or each.name for each in FORMATS.values() if each.takes_fp8))
        raise UnsupportedError(f"{weight.family or weight.name} weights take no FP8 activations; these do: {served}")
    if has_input_scale and weight.has_block_scales:
        raise UnsupportedError(
            f"activations of block weights get a scale for every {FP8_STAGE} columns at run time; omit input_scale"
        )
    return STATIC_FP8_INPUTS if has_input_scale else FP8_INPUTS


def split_op_format(op_format: str) -> tuple[str, str | None]:
    """The weight's format and its input_format."""
    weight, _, inputs = op_format.partition("+")
    return weight, inputs or None
