"""Checks the calibrated scale of a weight's activations."""

import torch

from ..errors import UnsupportedError
from .formats.codec import Checkpoint
from .inputs import FP8, InputFormat


def parse_input_scale(given: object, stored: Checkpoint, inputs: InputFormat) -> torch.Tensor:
    """A float32 scalar on the CPU. Fused shards may each give theirs, and so may a stack's experts."""
    if len(stored.shape) == 3:
        listed = isinstance(given, list | tuple) or (isinstance(given, torch.Tensor) and given.numel() > 1)
        if listed:
            values = list(given)  # type: ignore[call-overload]
            values += [None] * (stored.shape[0] - len(values))
            given = torch.cat([_checked(each, f"input_scale of expert {i}") for i, each in enumerate(values)])
        if inputs.name != FP8:
            _checked(given, "input_scale")
            raise UnsupportedError(
                "input_scale asks for NVFP4 activations, which nk.moe lacks; omit it to use 16 bits, or add "
                'input_format="fp8"'
            )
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
