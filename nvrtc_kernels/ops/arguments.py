"""Checks of tensor arguments, and facts about their layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..quant.packed import DTYPE_NAMES, PackedWeight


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


def check_input(x: Tensor, w: PackedWeight) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.dtype != w._dtype:
        fix = f"; pack it with dtype={x.dtype}" if x.dtype in DTYPE_NAMES else ""
        raise TypeError(f"x has dtype {x.dtype}, but the weight was packed for {w._dtype}{fix}")
    shape = x.shape
    if not shape or shape[-1] != w._k:
        raise ValueError(f"x has shape {list(shape)}, but its last dimension must be the weight's K = {w._k}")
    if x.device != w._tiles.device:
        raise ValueError(f"x is on device {x.device}, but the weight is on {w.device}")


def check_out(out: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    check_tensor("out", out, shape, (x.dtype,), x.device)
    require_distinct_elements("out", out)


def has_aligned_strides(tensor: Tensor) -> bool:
    """Whether rows are dense, and a multiple of 16 bytes apart."""
    *strides, step = tensor.stride()
    values = 16 // tensor.element_size()
    dense = step == 1 and all(size == 1 or not s % values for size, s in zip(tensor.shape, strides, strict=False))
    return dense or not tensor.numel()


def has_aligned_rows(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and has_aligned_strides(tensor)


def dense(tensor: Tensor) -> Tensor:
    """The tensor or a copy of it, contiguous and 16-byte aligned."""
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def span_bytes(tensor: Tensor) -> int:
    """From the tensor's first element to the end of its last."""
    steps = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + steps) * tensor.element_size() if tensor.numel() else 0


def row_stride_of(tensor: Tensor) -> int:
    """The one distance between the tensor's rows, or 0 unless they are dense, evenly spaced and apart."""
    *sizes, width = tensor.shape
    *strides, step = tensor.stride()
    if step != 1 and width != 1:
        return 0
    row_stride, rows = 0, 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1:
            continue
        if rows == 1:
            row_stride = stride
        elif stride != row_stride * rows:
            return 0
        rows *= size
    return row_stride if row_stride >= width else 0
