"""A weight whose activations are quantised too: its input_scale, and its bytes in the layout that mm_fp4 reads.

The swizzled block scales come first. The rows of codes follow as a checkpoint has them, each padded to 16 bytes.
"""

import math

import torch

from ..errors import UnsupportedError
from .checkpoint import Checkpoint, row_slices
from .formats import check_input_format, padded_row_bytes, swizzled_shape
from .recode import move_signs
from .swizzle import swizzle, unswizzle


def empty_bytes(n: int, k: int, device: torch.device) -> torch.Tensor:
    size = math.prod(swizzled_shape(n, k // 16)) + n * padded_row_bytes(k)
    return torch.zeros(size, dtype=torch.uint8, device=device)


def codes_offset(packed: torch.Tensor, n: int, k: int) -> int:
    return packed.numel() - n * padded_row_bytes(k)


def codes_of(packed: torch.Tensor, n: int, k: int) -> torch.Tensor:
    return packed[codes_offset(packed, n, k) :].view(n, -1)[:, : k // 2]


def write_bytes(packed: torch.Tensor, stored: Checkpoint) -> None:
    n, k = stored.shape
    for rows in row_slices(n, k):
        # Blackwell's MMA takes unsigned scales.
        codes, scales = move_signs(stored.weight[rows].to(packed.device), stored.weight_scale[rows].to(packed.device))
        slabs = swizzle(scales)
        codes_of(packed, n, k)[rows] = codes
        packed[rows.start * slabs.shape[1] :][: slabs.numel()] = slabs.flatten()


def read_bytes(packed: torch.Tensor, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of the codes and of the scales, as a checkpoint has them."""
    codes, scales = codes_of(packed, n, k), unswizzle(packed, slice(0, n), k // 16)
    return codes.clone(memory_format=torch.contiguous_format), scales.clone(memory_format=torch.contiguous_format)


def parse_input_scale(given: object, stored: Checkpoint) -> torch.Tensor:
    """A float32 scalar on the CPU. Fused shards may each give theirs, and a stack's experts must."""
    check_input_format(stored.format.name)
    if len(stored.shape) == 3:
        listed = isinstance(given, list | tuple) or (isinstance(given, torch.Tensor) and given.numel() > 1)
        values = list(given) if listed else [given]  # type: ignore[call-overload]
        for expert in range(stored.shape[0] if listed else 0):
            _checked(values[expert] if expert < len(values) else None, f"input_scale of expert {expert}")
        if not listed:
            _checked(given, "input_scale")
        raise UnsupportedError("input_scale asks for quantised activations, which nk.moe lacks; omit it to use 16 bits")
    distinct: torch.Tensor = _checked(given, "input_scale").unique()
    if len(distinct) > 1:
        raise ValueError(
            f"input_scale has values from {float(distinct[0]):g} to {float(distinct[-1]):g}, but rows that share an "
            "input share one; give the largest"
        )
    return distinct.reshape(())


def _checked(value: object, name: str) -> torch.Tensor:
    if value is None or (isinstance(value, torch.Tensor) and not value.numel()):
        raise ValueError(f"{name} is missing")
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} must be a floating-point tensor or a number, not {kind}")
    scales = value.detach().to("cpu", torch.float32).flatten()
    if (bad := scales[~(scales.isfinite() & (scales >= torch.finfo(torch.float32).tiny))]).numel():
        raise ValueError(f"{name} must be positive and finite, not {float(bad[0]):g}; was the layer calibrated?")
    return scales
