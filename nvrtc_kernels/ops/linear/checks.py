"""Checks of the tensors that go with a packed weight, shared by nk.linear and nk.moe."""

import torch
from torch import Tensor

from ...quant.packed import DTYPE_NAMES, PackedWeight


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
    check_like("out", out, shape, (x.dtype,), x.device)
    if not out.is_contiguous() and any(
        step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True)
    ):
        raise ValueError(f"out has strides {out.stride()}, so its elements overlap each other")


def check_like(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {device}")
