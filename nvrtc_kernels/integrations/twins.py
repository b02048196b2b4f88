"""Recognising a module by what its forward does, whatever its class or its source.

A twin of the module runs, with stand-ins for its layers and random values for its weights.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


class StandIn:
    """It has a module's attributes, and another forward."""

    def __init__(self, module: object, forward: Callable[..., Any]) -> None:
        self._module, self.forward = module, forward

    def __call__(self, *arguments: Any) -> Any:
        return self.forward(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def run_twin(module: Any, parts: dict[str, Any], *arguments: Any, **named: Any) -> Any:
    """`parts` are tensors, or the forwards of stand-ins. A forward that uses any other layer or weight fails."""
    twin = copy.copy(module)
    twin.__dict__ |= {
        name: StandIn(getattr(module, name), part) if callable(part) else part for name, part in parts.items()
    }
    twin.__dict__ |= {"_modules": {}, "_parameters": {}, "_buffers": {}}
    forward = module.forward.__func__ if inspect.ismethod(module.forward) else type(module).forward
    with torch.no_grad():
        return forward(twin, *arguments, **named)


def seeded(dtype: torch.dtype = torch.float64) -> Callable[..., Tensor]:
    """torch.randn on the CPU, which leaves the model's random numbers alone."""
    return partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")


def norm_by_trial(module: Any, dtype: torch.dtype, device: torch.device) -> tuple[float, float] | None:
    """The eps and the weight_offset with which nk.rms_norm is this module, if any. It may take a residual too."""
    eps, weight = getattr(module, "variance_epsilon", getattr(module, "eps", None)), getattr(module, "weight", None)
    if "RMSNorm" not in type(module).__name__ or not isinstance(eps, float) or not torch.is_tensor(weight):
        return None
    names = list(inspect.signature(type(module).forward).parameters)[2:]
    if names not in ([], ["residual"]) or weight.dim() != 1:
        return None
    random, width = seeded(), len(weight)
    # The rows show eps, and the columns show a norm that takes out the mean or works in groups.
    rows = torch.tensor([[8], [eps**0.5]], device="cpu") * torch.linspace(0.2, 2, width, device="cpu")
    x, residual, weight = (each.to(device, dtype) for each in (*(random(2, 2, width) + 0.5) * rows, random(width)))

    def agrees(found: Tensor, exact: Tensor) -> bool:
        bound = 3 * torch.finfo(dtype).eps * exact.norm(dim=1)
        return found.dtype == dtype and bool(((found - exact).norm(dim=1) <= bound).all())

    def normed(total: Tensor, offset: float) -> Tensor:
        return torch.nn.functional.rms_norm(total.double(), (width,), weight.double() + offset, eps)

    try:
        pairs = [(run_twin(module, {"weight": weight}, x.clone()), x)]
        if names:
            y, total = run_twin(module, {"weight": weight}, x.clone(), residual.clone())
            if not agrees(total, x.double() + residual):
                return None
            pairs.append((y, total))
        return next(
            ((eps, offset) for offset in (0.0, 1.0) if all(agrees(y, normed(of, offset)) for y, of in pairs)), None
        )
    except Exception:  # a model's own code can raise anything
        return None
