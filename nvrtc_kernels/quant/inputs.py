"""The activation formats: what a weight's activations are when they meet the MMA. Imports no torch."""

from dataclasses import dataclass

from ..errors import UnsupportedError


@dataclass(frozen=True)
class InputFormat:
    """It selects the weight's packed layout, in packed.py, and the quantiser and the kernels, in ops/linear/op.py."""

    name: str
    op_format: str = ""  # what the torch ops are told in place of the weight's format, if its kernels are others
    has_input_scale: bool = False  # a calibrated scale for the whole tensor, which lies after the rows' scales


SIXTEEN_BITS = InputFormat("16-bit")
NVFP4_INPUTS = InputFormat("nvfp4", "w4a4", has_input_scale=True)
_CALIBRATED = {"nvfp4": NVFP4_INPUTS}  # by the weight's format


def calibrated_inputs(weight_format: str) -> InputFormat:
    """What an input_scale asks for."""
    if weight_format not in _CALIBRATED:
        raise UnsupportedError(
            f"input_scale asks for {weight_format} activations, but only nvfp4 ones have a kernel; "
            "omit it to use 16 bits"
        )
    return _CALIBRATED[weight_format]
