"""Our kernels for a loaded model's norms, gated activations and routers.

Each module keeps its class, its layers and its weights. A norm or an activation also keeps its gradient.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...models.layers import NORM_WIDTHS
from ...ops.autograd import forward_only
from ...ops.gemm.reference import activate
from ...ops.router.op import problem_of, route_with_logits
from ...ops.router.selection import SCORINGS, Selection
from ...ops.rowwise.activation import joined
from ...ops.rowwise.op import rms_norm
from ...ops.rowwise.plan import NormProblem
from ...quant.gated import ACTIVATIONS
from ..twins import norm_by_trial, run_twin, seeded
from .experts import QuantExperts

_BIASES = ("bias", "e_score_correction_bias")
_TOKENS = 16
Forward = Callable[[Any, Tensor], Any]


def take_modules(model: Any) -> None:
    config = model.config.get_text_config()
    widths = [vars(config).get(key) for key in NORM_WIDTHS]  # which prewarm builds
    for module in model.modules():
        with contextlib.suppress(ValueError):  # a size that no kernel serves
            _take(module, _norm_of(module, widths) or _mlp_of(module))
        for child in module.children() if isinstance(getattr(module, "experts", None), QuantExperts) else ():
            with contextlib.suppress(TypeError, ValueError):
                _take(child, _router_of(child, model.dtype))


def _take(module: Any, ours: Forward | None) -> None:
    if ours:  # accelerate's hook, which brings inputs to the module's device, stays outermost
        setattr(
            module, "_old_forward" if hasattr(module, "_old_forward") else "forward", partial(_forward, module, ours)
        )


def _forward(module: Any, ours: Forward, *arguments: Any, **named: Any) -> Any:
    is_usual = len(arguments) == 1 and not named and arguments[0].dtype in (torch.bfloat16, torch.float16)
    found = ours(module, arguments[0]) if is_usual else None
    return type(module).forward(module, *arguments, **named) if found is None else found


def _norm_of(module: Any, widths: list[Any]) -> Forward | None:
    if (found := norm_by_trial(module, torch.float32, torch.device("cpu"))) and len(module.weight) in widths:
        NormProblem(len(module.weight))
        return partial(_norm, *found)
    return None


def _norm(eps: float, offset: float, module: Any, x: Tensor) -> Tensor | None:
    if module.weight.dtype != x.dtype:
        return None
    y = rms_norm(x.detach(), module.weight.detach(), eps, weight_offset=offset)
    return _with_gradient(y, type(module).forward(module, x)) if _wants_gradient(x, module.weight) else y


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _with_gradient(ours: Tensor, theirs: Tensor) -> Tensor:
    """Our values, so that they do not depend on whether gradients are on."""
    return ours + (theirs - theirs.detach())


def _mlp_of(module: Any) -> Forward | None:
    if not all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn")):
        return None
    x = seeded()(2, 64) * torch.logspace(-1, 3, 64, device="cpu")  # large values show a clamp
    parts = {"gate_proj": lambda x: 2 * x, "up_proj": lambda x: x.flip(0), "down_proj": lambda x: x + 1}
    try:
        found = run_twin(module, parts | {"act_fn": module.act_fn}, x.clone())
        names = [name for name in ACTIVATIONS if torch.allclose(found, activate(2 * x, x.flip(0), name) + 1)]
    except Exception:  # a model's own code can raise anything
        return None
    return partial(_mlp, names[0]) if names and module.gate_proj.out_features % 8 == 0 else None


def _mlp(activation: str, module: Any, x: Tensor) -> Any:
    gate, up = module.gate_proj(x), module.up_proj(x)
    if not gate.dtype == up.dtype == x.dtype or gate.device != up.device:
        return module.down_proj(module.act_fn(gate) * up)
    y = joined(gate.detach(), up.detach(), activation)
    return module.down_proj(_with_gradient(y, module.act_fn(gate) * up) if _wants_gradient(gate, up) else y)


def _router_of(module: Any, dtype: torch.dtype) -> Forward | None:
    """For one that gives its logits, the weights and the ids."""
    if not hasattr(module, "top_k") or not torch.is_tensor(getattr(module, "weight", None)):
        return None
    random, problem = seeded(torch.float32), problem_of(*module.weight.shape, dtype)
    x, parts = random(_TOKENS, problem.hidden), {"weight": random(*module.weight.shape) * problem.hidden**-0.5}
    parts |= {name: random(problem.experts).abs() / 8 for name in _BIASES if getattr(module, name, None) is not None}
    logits = x @ parts["weight"].T + parts.get("bias", 0)
    groups = getattr(module, "num_group", None) or 1, getattr(module, "topk_group", None) or 1
    scale = getattr(module, "routed_scaling_factor", 1.0)

    def spread(ids: Tensor, weights: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter(1, ids.long(), weights)

    try:
        found_logits, weights, ids = run_twin(module, parts, x)
        found = spread(ids, weights) if torch.allclose(found_logits, logits, atol=1e-5) else None
    except Exception:  # as above
        return None
    for scoring, renormalize in product(SCORINGS, (True, False)) if found is not None else ():
        (how := Selection(module.top_k, scoring, *groups, renormalize, scale)).check(problem.experts)
        if torch.allclose(found, spread(*how.reference(logits, parts.get(_BIASES[1]), None)), rtol=1e-4):  # type: ignore[arg-type]
            return partial(_route, how)
    return None


def _route(how: Selection, module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    bias, selection_bias = (getattr(module, name, None) for name in _BIASES)
    if module.weight.dtype != x.dtype or any(
        each is not None and each.dtype not in (x.dtype, torch.float32) for each in (bias, selection_bias)
    ):
        return None
    ids, weights, logits = route_with_logits(
        x.reshape(-1, module.weight.shape[1]), module.weight, bias, selection_bias, how
    )
    return (
        forward_only(logits, None, "nk.route", x, module.weight),
        forward_only(weights, None, "nk.route", x, module.weight),
        ids,
    )
