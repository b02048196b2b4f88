"""A gated MLP's activation: in the epilogue of our linear layer before it, or else as a kernel of ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...ops.rowwise.activation import activation_kernel, gated_activation
from ..engines.engine import require
from ..engines.gated_mlp import feeds_only_its_activation
from ..engines.methods import LinearMethod

_ACTIVATIONS = "vllm.model_executor.layers.activation"


def install() -> None:
    for name in ("SiluAndMul", "GeluAndMul"):
        require(f"{_ACTIVATIONS}:{name}")


def fuse(mlp: Any, config: Any, device: int | None) -> str | None:
    """Before its weights are packed. Says what it took, if this is an MLP whose first layer is ours."""
    layer: Any = getattr(mlp, "gate_up_proj", None)
    method, act_fn = getattr(layer, "quant_method", None), getattr(mlp, "act_fn", None)
    # In a model from transformers, vLLM wraps the activation.
    owner, name = (act_fn, "act") if type(act_fn).__name__ == "ActAndMulQuant" else (mlp, "act_fn")
    if not isinstance(method, LinearMethod) or not (activation := _activation_of(getattr(owner, name, None))):
        return None
    if config.lora_config or layer.skip_bias_add or getattr(layer, "gather_output", True):
        raise UnsupportedError("LoRA, a late bias or a gather lies between its first layer and its activation")
    if not feeds_only_its_activation(mlp):
        raise UnsupportedError("its forward does more than two layers with an activation between them")
    method.ours.gate(activation)
    setattr(owner, name, nn.Identity())
    return f"the activation {activation} in the epilogue"


def take_activation(module: Any, config: Any, device: int | None) -> str | None:
    if not (activation := _activation_of(module)):
        return None
    dtype = config.model_config.dtype
    if device is not None:
        activation_kernel(dtype, device, None)
    module._forward_method = partial(_activate, module._forward_method, activation, dtype)
    return f"the activation {activation}"


def _activation_of(module: Any) -> str | None:
    if type(module) is require(f"{_ACTIVATIONS}:GeluAndMul"):
        return "geglu" if module.approximate == "tanh" else None
    return "swiglu" if type(module) is require(f"{_ACTIVATIONS}:SiluAndMul") else None


def _activate(original: Callable[..., Any], activation: str, dtype: torch.dtype, x: Tensor) -> Any:
    return gated_activation(x, activation) if x.dtype == dtype and x.shape[-1] % 16 == 0 else original(x)
