"""Our kernels for the work between a layer's matrices: norms, a gated MLP's activation, rotary and the cache write.

They are launched with PDL, as our linear layers and attention are, so each kernel of a layer starts during the one
before it. The model's own modules stay in place, and one that we do not recognise keeps its forward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...ops.rowwise.activation import activation_kernel, gated_activation
from ...ops.rowwise.op import rms_norm
from ...ops.rowwise.plan import NormProblem
from ...ops.rowwise.runner import norm_kernel
from ...quant.formats import dtype_name
from ...quant.packed import DTYPE_NAMES
from ..engines.engine import require, wrap
from ..engines.residuals import fold_residuals
from . import rotary
from .settings import VLLM

_LAYERS, _PASSES = "vllm.model_executor.layers", "vllm.compilation.passes"


def install() -> None:
    rotary.install()
    for name in ("activation:SiluAndMul", "activation:GeluAndMul", "layernorm:RMSNorm", "layernorm:GemmaRMSNorm"):
        require(f"{_LAYERS}.{name}")
    loader = "vllm.model_executor.model_loader.base_loader:BaseModelLoader"
    wrap(f"{loader}.load_model", "self vllm_config model_config ...", _load_model)
    require(f"{_PASSES}.inductor_pass:CallableInductorPass")
    wrap(f"{_PASSES}.pass_manager:PostGradPassManager.configure", "self ...", _add_pass)


def _add_pass(original: Callable[..., None], manager: Any, *arguments: Any, **options: Any) -> None:
    original(manager, *arguments, **options)
    manager.add(require(f"{_PASSES}.inductor_pass:CallableInductorPass")(fold_residuals))


def _load_model(
    original: Callable[..., nn.Module], loader: Any, vllm_config: Any, model_config: Any, *rest: Any, **more: Any
) -> nn.Module:
    model = original(loader, vllm_config, model_config, *rest, **more)
    if model_config is not vllm_config.model_config:
        VLLM.keeps("the work between a draft model's matrices", "the part `step` takes only the main model")
    elif model_config.dtype not in DTYPE_NAMES:
        VLLM.keeps("the work between the matrices", f"its dtype is {model_config.dtype}")
    else:
        for name, module in model.named_modules():
            try:
                if what := _take(module, vllm_config):
                    VLLM.say(f"serves {what}")
            except (UnsupportedError, ValueError) as error:
                VLLM.keeps(name, error)
    return model


def _take(module: Any, config: Any) -> str | None:
    dtype, device = config.model_config.dtype, torch.cuda.current_device() if torch.cuda.is_available() else None
    if activation := _activation_of(module):
        if device is not None:
            activation_kernel(dtype, device, None)
        module._forward_method = partial(_activate, module._forward_method, activation, dtype)
        return f"the activation {activation}"
    offset = rotary.weight_offset_of(module)
    if offset is not None and len(module.weight) == config.model_config.get_hidden_size():
        if config.compilation_config.pass_config.fuse_allreduce_rms and config.parallel_config.tensor_parallel_size > 1:
            raise UnsupportedError("vLLM fuses it with the all-reduce before it")
        NormProblem(len(module.weight), dtype_name(dtype))
        if device is not None:
            norm_kernel(len(module.weight), dtype, device, None)
        module._forward_method = partial(_norm, module._forward_method, module, offset, dtype)
        return f"norms of {len(module.weight)}"
    return rotary.take(module, config, device)


def _activation_of(module: Any) -> str | None:
    if type(module) is require(f"{_LAYERS}.activation:GeluAndMul"):
        return "geglu" if module.approximate == "tanh" else None
    return "swiglu" if type(module) is require(f"{_LAYERS}.activation:SiluAndMul") else None


def _activate(original: Callable[..., Any], activation: str, dtype: torch.dtype, x: Tensor) -> Any:
    return gated_activation(x, activation) if x.dtype == dtype and x.shape[-1] % 16 == 0 else original(x)


def _norm(
    original: Callable[..., Any],
    module: Any,
    offset: float,
    dtype: torch.dtype,
    x: Tensor,
    residual: Tensor | None = None,
) -> Any:
    is_usual = x.dtype == dtype and module.weight.dtype in (dtype, torch.float32)
    if not is_usual or (residual is not None and (residual.dtype != dtype or residual.dim() != x.dim())):
        return original(x, residual)
    return rms_norm(x, module.weight.detach(), module.variance_epsilon, residual=residual, weight_offset=offset)
