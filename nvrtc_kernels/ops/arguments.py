"""Checks of tensor arguments, and facts about their layout."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if not isinstance(tensor, Tensor):
        require_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}, not {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but the other tensors are on {device}")


def require_distinct_elements(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous() and any(
        step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} has strides {tensor.stride()}, so its elements overlap each other")


def has_aligned_strides(tensor: Tensor) -> bool:
    """Whether rows are dense, and a multiple of 16 bytes apart."""
    *strides, step = tensor.stride()
    values = 16 // tensor.element_size()
    dense = step == 1 and all(size == 1 or not s % values for size, s in zip(tensor.shape, strides, strict=False))
    return dense or not tensor.numel()


def has_aligned_rows(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and has_aligned_strides(tensor)


def span_bytes(tensor: Tensor) -> int:
    """From the tensor's first element to the end of its last."""
    steps = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + steps) * tensor.element_size() if tensor.numel() else 0
