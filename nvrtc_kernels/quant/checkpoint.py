"""A caller's tensors -> a checked Checkpoint."""

from dataclasses import replace

import torch

from .formats import check_shape, get_format
from .formats.checks import as_bytes, as_floats, check_dimensions, first_place, is_per_row, row_shapes
from .formats.codec import Checkpoint, codec_of


def parse(
    weight: object, weight_scale: object, global_scale: object, format_name: str, zero_point: object = None
) -> Checkpoint:
    """Checks a caller's tensors, values included, and puts them on the weight's device."""
    codec = codec_of(get_format(format_name))
    codes = as_bytes("weight", weight, codec.code_dtypes, codec.format)
    check_dimensions("weight", codes)
    if codes.device.type not in ("cpu", "cuda"):
        raise ValueError(f"weight must be on a CPU or CUDA device, not {codes.device}")
    shape = *codes.shape[:-1], codes.shape[-1] * 8 // codec.format.bits
    if zero_point is not None and not codec.format.with_zero_point:
        raise ValueError(f"a zero_point was given, but {format_name} weights have none")
    format = codec.variant(format_name, shape, weight_scale, zero_point)
    check_shape(shape[-2], shape[-1], format)
    stored = codec_of(format).parse(codes, shape, weight_scale)
    if format.has_zero_point:
        stored = replace(stored, zero_point=_parse_zero_point(zero_point, stored))

    factor = None if global_scale is None else as_floats("global_scale", global_scale, codes.device)
    if factor is not None and not is_per_row(factor, shape):
        raise ValueError(f"global_scale must be a scalar or have shape {row_shapes(shape)}, not {list(factor.shape)}")
    return replace(stored, global_scale=factor)


def _parse_zero_point(given: object, stored: Checkpoint) -> torch.Tensor:
    format, wanted = stored.format, stored.weight_scale.shape
    if given is None:
        raise ValueError(f"zero_point is missing, and {format.name} needs one")
    zero_point = as_bytes("zero_point", given, (torch.uint8,), format).to(stored.weight.device)
    if zero_point.shape != wanted:
        raise ValueError(f"zero_point must have weight_scale's shape {list(wanted)}, not {list(zero_point.shape)}")
    largest = 2**format.bits - 1
    if place := first_place(zero_point, lambda part: part > largest):
        found = int(zero_point[tuple(place)])
        raise ValueError(f"zero_point holds {found} at {place}, but the largest {format.bits}-bit code is {largest}")
    return zero_point
