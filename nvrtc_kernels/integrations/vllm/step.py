"""Our kernels for the work between a layer's matrices: norms, activations, rotary, the cache write and routers.

They are launched with PDL, as our linear layers and attention are, so each kernel of a layer starts during the one
before it. The model's own modules stay in place, and one that we do not recognise keeps its forward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...ops.rowwise.op import rms_norm
from ...ops.rowwise.plan import NormProblem
from ...ops.rowwise.runner import norm_kernel
from ...quant.formats import dtype_name
from ...quant.packed import DTYPE_NAMES
from ..engines.engine import require, wrap
from ..engines.passes import fuse_norms
from ..twins import norm_by_trial
from . import mlp, rotary, router
from .settings import VLLM

_LAYERS, _PASSES = "vllm.model_executor.layers", "vllm.compilation.passes"
# It is given a module, vLLM's config and the GPU's index, and says what it took.
Taker = Callable[[Any, Any, int | None], str | None]


def install() -> None:
    rotary.install()
    mlp.install()
    for name in ("RMSNorm", "GemmaRMSNorm"):
        require(f"{_LAYERS}.layernorm:{name}")
    loader = "vllm.model_executor.model_loader.base_loader:BaseModelLoader"
    loaded = mlp.take_activation, _take_norm, rotary.take, router.take
    for method, takers in (("create_model", (mlp.fuse,)), ("load_model", loaded)):
        wrap(f"{loader}.{method}", "self vllm_config model_config ...", partial(_offer_modules, takers))
    require(f"{_PASSES}.inductor_pass:CallableInductorPass")
    wrap(f"{_PASSES}.pass_manager:PostGradPassManager.configure", "self ...", _add_pass)


def _add_pass(original: Callable[..., None], manager: Any, *arguments: Any, **options: Any) -> None:
    original(manager, *arguments, **options)
    manager.add(require(f"{_PASSES}.inductor_pass:CallableInductorPass")(fuse_norms))


def _offer_modules(
    takers: tuple[Taker, ...],
    original: Callable[..., nn.Module],
    loader: Any,
    vllm_config: Any,
    model_config: Any,
    *rest: Any,
    **more: Any,
) -> nn.Module:
    model = original(loader, vllm_config, model_config, *rest, **more)
    device = torch.cuda.current_device() if torch.cuda.is_available() else None
    if model_config is not vllm_config.model_config:
        VLLM.keeps("the work between a draft model's matrices", "the part `step` takes only the main model")
    elif model_config.dtype not in DTYPE_NAMES:
        VLLM.keeps("the work between the matrices", f"its dtype is {model_config.dtype}")
    else:
        for name, module in list(model.named_modules()):
            try:
                if what := next(filter(None, (take(module, vllm_config, device) for take in takers)), None):
                    VLLM.say(f"serves {what}")
            except (UnsupportedError, ValueError) as error:
                VLLM.keeps(name, error)
    return model


def _take_norm(module: Any, config: Any, device: int | None) -> str | None:
    dtype, width, offset = (
        config.model_config.dtype,
        config.model_config.get_hidden_size(),
        rotary.weight_offset_of(module),
    )
    if getattr(getattr(module, "weight", None), "shape", None) != (width,):
        return None
    hook = "forward" if offset is None else "_forward_method"
    if offset is None:  # some models have a class of their own
        if not (found := norm_by_trial(module, dtype, module.weight.device)):
            return None
        eps, offset = found
    else:
        eps = module.variance_epsilon
    if config.compilation_config.pass_config.fuse_allreduce_rms and config.parallel_config.tensor_parallel_size > 1:
        raise UnsupportedError("vLLM fuses it with the all-reduce before it")
    NormProblem(width, dtype_name(dtype))
    if device is not None:
        norm_kernel(width, dtype, device, None, None)
    setattr(module, hook, partial(_norm, getattr(module, hook), module, eps, offset, dtype))
    return f"norms of {width}"


def _norm(
    original: Callable[..., Any],
    module: Any,
    eps: float,
    offset: float,
    dtype: torch.dtype,
    x: Tensor,
    residual: Tensor | None = None,
) -> Any:
    is_usual = x.dtype == dtype and module.weight.dtype in (dtype, torch.float32)
    if not is_usual or (residual is not None and (residual.dtype != dtype or residual.dim() != x.dim())):
        return original(x) if residual is None else original(x, residual)
    return rms_norm(x, module.weight.detach(), eps, residual=residual, weight_offset=offset)
