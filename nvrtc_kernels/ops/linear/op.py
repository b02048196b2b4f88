"""nk.linear: the argument checks, the eager path, and the torch ops that tracing sees."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...quant.packed import DTYPE_NAMES, PackedWeight, require_packed
from ..tracing import is_eager
from .problem import LinearProblem
from .reference import linear_reference
from .runner import Runner


@cache
def _runner(n: int, k: int, format: str, dtype: torch.dtype, batch_invariant: bool, device: int) -> Runner:
    return Runner(LinearProblem(n, k, format, DTYPE_NAMES[dtype], batch_invariant), device)


def preload(w: PackedWeight, *, batch_invariant: bool = False) -> None:
    """Loads every kernel that nk.linear can need for this weight, so that no later call compiles or reads the disk."""
    require_packed(w)
    if w.device.type == "cuda":
        _runner(w._n, w._k, w._format, w._dtype, bool(batch_invariant), w.device.index).load_all()


def linear(
    x: Tensor, w: PackedWeight, bias: Tensor | None = None, *, out: Tensor | None = None, batch_invariant: bool = False
) -> Tensor:
    """x @ W.T + bias for x of shape [..., K]. Sums, scale and bias are fp32, rounded once. Forward only.

    A row's bits are the same in every call of up to 32 rows, and with `batch_invariant` in every call.
    """
    _check(x, w, bias, out)
    arguments = (w._tiles, w._scales, bias, w._format, w._n, bool(batch_invariant))
    if is_eager(x):
        return _run(x, *arguments, out)
    arguments = (*arguments[:2], None if bias is None else bias.detach(), *arguments[3:])
    if out is None:
        y: Tensor = torch.ops.nvrtc_kernels.linear(x.detach(), *arguments)
        return y
    torch.ops.nvrtc_kernels.linear_out(x.detach(), *arguments, out)
    return out


def _check(x: Tensor, w: PackedWeight, bias: Tensor | None, out: Tensor | None) -> None:
    require_packed(w)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.dtype != w._dtype:
        fix = f"; pack it with dtype={x.dtype}" if x.dtype in DTYPE_NAMES else ""
        raise TypeError(f"x has dtype {x.dtype}, but the weight was packed for {w._dtype}{fix}")
    shape, device = x.shape, x.device
    if not shape or shape[-1] != w._k:
        raise ValueError(f"x has shape {list(shape)}, but its last dimension must be the weight's K = {w._k}")
    if device != w._tiles.device:
        raise ValueError(f"x is on device {device}, but the weight is on {w.device}")
    if bias is not None:
        _check_like("bias", bias, (w._n,), (x.dtype, torch.float32), device)
    if out is not None:
        _check_like("out", out, (*shape[:-1], w._n), (x.dtype,), device)
        if not out.is_contiguous() and any(
            step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True)
        ):
            raise ValueError(f"out has strides {out.stride()}, so its elements overlap each other")


def _check_like(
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


def _run(
    x: Tensor,
    tiles: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    format: str,
    n: int,
    batch_invariant: bool,
    out: Tensor | None = None,
) -> Tensor:
    if x.is_cuda:
        runner = _runner(n, x.shape[-1], format, x.dtype, batch_invariant, x.get_device())
        return runner.run(x, tiles, scales, bias, out)
    y = (_shape_only if x.is_meta else linear_reference)(x, tiles, scales, bias, format, n)
    return y if out is None else out.copy_(y)


def _shape_only(
    x: Tensor, tiles: Tensor, scales: Tensor, bias: Tensor | None, format: str, n: int, *_: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], n))


def _run_out(*arguments: Any) -> None:
    _run(*arguments)


# The kernel is chosen by M inside the op, so one compiled graph serves every M.
_INPUTS = "Tensor x, Tensor tiles, Tensor scales, Tensor? bias, str format, int n, bool batch_invariant"
_library = torch.library.Library("nvrtc_kernels", "FRAGMENT")
_library.define(f"linear({_INPUTS}) -> Tensor")
_library.define(f"linear_out({_INPUTS}, Tensor(a!) out) -> ()")
for _key in ("CPU", "CUDA"):
    _library.impl("linear", _run, _key)
    _library.impl("linear_out", _run_out, _key)
torch.library.register_fake("nvrtc_kernels::linear", _shape_only, lib=_library)
torch.library.register_fake("nvrtc_kernels::linear_out", lambda *_: None, lib=_library)
