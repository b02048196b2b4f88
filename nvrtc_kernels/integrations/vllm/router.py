"""Our kernels for the router of experts that we serve: its top-k, and its logits if vLLM's runner holds that layer.

Both run inside vLLM's opaque op for a layer of experts, so they can look at each call's size.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ...errors import UnsupportedError
from ...ops.router.op import logits_of, problem_of, runner_of, top_k_of
from ...ops.router.plan import RouterProblem
from ...ops.router.selection import Selection
from ...ops.tracing import is_eager
from ..engines.methods import ExpertsMethod
from .settings import VLLM

_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_EXTRAS = ("num_fused_shared_experts", "_hash_indices_table", "bias_vl")
MOST_TOKENS = 64  # past this, the engine's matmul is faster


def take(runner: Any, config: Any, device: int | None) -> str | None:
    """Says what it took, if this is the runner of experts that we serve."""
    method = getattr(getattr(runner, "routed_experts", None), "quant_method", None)
    if not isinstance(method, ExpertsMethod) or not hasattr(runner, "router"):
        return None
    router, model = runner.router, config.model_config
    try:
        problem, how = problem_of(router.global_num_experts, model.get_hidden_size(), model.dtype), selection_of(router)
    except (UnsupportedError, ValueError) as error:
        VLLM.keeps("the experts' router", error)
        return None
    router._compute_routing = partial(_top_k, router._compute_routing, router, problem, how, model.dtype)
    if device is not None:
        runner_of(problem, device).load_all()
    gate = getattr(runner, "gate", None)
    if config.lora_config or not _is_plain(gate, problem, model.dtype):
        return f"the top-k of routers of {problem.experts} experts"
    gate.forward = partial(_logits, gate.forward, gate, problem)  # type: ignore[union-attr]
    return f"routers of {problem.experts} experts"


def selection_of(router: Any) -> Selection:
    kind, extras = type(router), (getattr(router, name, None) for name in _EXTRAS)
    if kind.__name__ not in _ROUTERS or not kind.__module__.startswith("vllm.model_executor.layers.fused_moe.router."):
        raise UnsupportedError(f"it is a {kind.__name__}")
    if any(torch.is_tensor(each) or each for each in extras):
        raise UnsupportedError("it adds shared experts, or looks at the token ids")
    groups = getattr(router, "num_expert_group", 1), getattr(router, "topk_group", 1)
    how = Selection(
        router.top_k,
        router.scoring_func,
        *groups,
        bool(router.renormalize),
        getattr(router, "routed_scaling_factor", 1.0),
    )
    how.check(router.global_num_experts)
    if router.global_num_experts == how.groups:
        raise UnsupportedError("each of its groups has one expert")
    return how


def _is_plain(gate: Any, problem: RouterProblem, dtype: torch.dtype) -> bool:
    return (
        type(gate).__name__ in ("GateLinear", "ReplicatedLinear")
        and type(gate.quant_method) is UnquantizedLinearMethod
        and (gate.weight.shape, gate.weight.dtype) == ((problem.experts, problem.hidden), dtype)
        and (gate.bias is None or gate.bias.dtype in (dtype, torch.float32))
        and gate.return_bias
        and not gate.skip_bias_add
    )


def _logits(original: Callable[..., Any], gate: Any, problem: RouterProblem, x: Tensor) -> Any:
    is_usual = is_eager(x) and x.dtype == gate.weight.dtype and x.shape[1:] == (problem.hidden,)
    if is_usual and (len(x) <= MOST_TOKENS or VLLM.is_deterministic()):
        return logits_of(problem, x, gate.weight, gate.bias), None
    return original(x)


def _top_k(
    original: Callable[..., Any],
    router: Any,
    problem: RouterProblem,
    how: Selection,
    dtype: torch.dtype,
    hidden_states: Tensor,
    router_logits: Tensor,
    *rest: Any,
    **more: Any,
) -> Any:
    bias = getattr(router, "e_score_correction_bias", None)
    are_floats = all(each is None or each.dtype in (dtype, torch.float32) for each in (router_logits, bias))
    if not (is_eager(router_logits) and are_floats and router_logits.shape[1:] == (problem.experts,)):
        return original(hidden_states, router_logits, *rest, **more)
    ids, weights = top_k_of(problem, router_logits, how, bias, _padding(len(router_logits)))
    return weights, ids


def _padding(tokens: int) -> Tensor | None:
    """The rows that only fill a CUDA graph. With data parallelism, the mask may cover just this rank's."""
    if not (getattr(envs, "VLLM_MOE_SKIP_PADDING", False) and is_forward_context_available()):
        return None
    mask: Tensor | None = getattr(get_forward_context(), "is_padding", None)
    return mask[:tokens] if mask is not None and len(mask) >= tokens and mask.dtype == torch.bool else None
