"""The opaque ops that tracers see, and whether a call may skip torch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("nvrtc_kernels", "FRAGMENT")


def define_op(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Kernels are chosen inside `run`, so one compiled graph serves every size."""
    _library.define(name + signature)
    for key in ("CPU", "CUDA"):
        _library.impl(name, run, key)
    torch.library.register_fake(f"nvrtc_kernels::{name}", fake, lib=_library)


def define_op_with_out(name: str, inputs: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """An op that returns one tensor, and `name`_out, which gives `run` that tensor as `out`."""

    def run_out(*arguments: Any) -> None:
        run(*arguments[:-1], out=arguments[-1])

    define_op(name, f"({inputs}) -> Tensor", run, fake)
    define_op(f"{name}_out", f"({inputs}, Tensor(a!) out) -> ()", run_out, lambda *_: None)


def call_op(name: str, *arguments: Any, out: torch.Tensor | None) -> torch.Tensor:
    """One of the two that define_op_with_out made."""
    if out is None:
        result: torch.Tensor = getattr(torch.ops.nvrtc_kernels, name)(*arguments)
        return result
    getattr(torch.ops.nvrtc_kernels, f"{name}_out")(*arguments, out)
    return out


def is_eager(*tensors: torch.Tensor) -> bool:
    """False under torch.compile, under other tracers and for tensor subclasses, which must all see the op."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator would double this function's cost)
        if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
            return False
    return True
