"""Checks of a caller's tensors that several formats share."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import Format, check_experts
from .parts import Shape, parts


def spelled(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def check_dimensions(name: str, tensor: Tensor) -> None:
    if tensor.dim() not in (2, 3):
        raise ValueError(
            f"{name} must have two dimensions, or three for a stack of experts, but its shape is {list(tensor.shape)}"
        )
    if tensor.dim() == 3:
        check_experts(len(tensor))


def is_per_row(scale: Tensor, shape: Shape) -> bool:
    if scale.numel() == 1 or scale.shape in (shape[:-1], (*shape[:-1], 1)):
        return True
    if len(shape) == 2:
        return False
    experts, n, _ = shape
    return scale.shape in ((experts,), (experts, 1), (experts, 1, 1)) or (scale.shape == (experts, 2) and n % 2 == 0)


def row_shapes(shape: Shape) -> str:
    others = f"[{shape[0]}] (per expert), [{shape[0]}, 2] (per half, for an even N) or " if len(shape) == 3 else ""
    return f"{others}{list(shape[:-1])} (per row)"


def as_bytes(name: str, value: object, dtypes: tuple[torch.dtype, ...], format: Format) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))} for {format.name}, not {value.dtype}")
    return value.detach().view(torch.uint8)


def as_floats(name: str, value: object, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A finite copy."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor or a number, not {type(value).__name__}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
    floats = value.detach().to(device, dtype, copy=True)
    if not floats.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return floats


def first_place(tensor: Tensor, test: Callable[[Tensor], Tensor]) -> list[int] | None:
    """The index of the first element that passes the test."""
    for part in parts(tensor.shape):
        if (found := test(tensor[part])).any():
            *within, column = found.nonzero()[0].tolist()
            return [*(rows.start + index for rows, index in zip(part, within, strict=True)), column]
    return None
