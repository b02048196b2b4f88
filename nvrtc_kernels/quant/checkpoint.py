"""A caller's tensors -> a checked Checkpoint."""

from dataclasses import replace

from .formats import check_shape, get_format
from .formats.checks import as_bytes, as_floats, check_dimensions, is_per_row, row_shapes
from .formats.codec import Checkpoint, codec_of


def parse(weight: object, weight_scale: object, global_scale: object, format_name: str) -> Checkpoint:
    """Checks a caller's tensors, values included, and puts them on the weight's device."""
    codec = codec_of(get_format(format_name))
    codes = as_bytes("weight", weight, codec.code_dtypes, codec.format)
    check_dimensions("weight", codes)
    if codes.device.type not in ("cpu", "cuda"):
        raise ValueError(f"weight must be on a CPU or CUDA device, not {codes.device}")
    shape = *codes.shape[:-1], codes.shape[-1] * 8 // codec.format.bits
    check_shape(shape[-2], shape[-1], codec.format)
    stored = codec.parse(codes, shape, weight_scale)

    factor = None if global_scale is None else as_floats("global_scale", global_scale, codes.device)
    if factor is not None and not is_per_row(factor, shape):
        raise ValueError(f"global_scale must be a scalar or have shape {row_shapes(shape)}, not {list(factor.shape)}")
    return replace(stored, global_scale=factor)
