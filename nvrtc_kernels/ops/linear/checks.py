"""Checks of the tensors that go with a packed weight, shared by nk.linear and nk.moe."""

from torch import Tensor

from ...quant.packed import DTYPE_NAMES, PackedWeight
from ..arguments import check_tensor, require_distinct_elements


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
