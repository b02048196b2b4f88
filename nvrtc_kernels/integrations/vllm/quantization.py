"""Our methods for the linear layers and experts of vLLM's ModelOpt configs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import modelopt

from ..engines.engine import require, wrap
from ..engines.methods import EXPERT_PARAMETERS, LINEAR_PARAMETERS, ExpertsMethod, LinearMethod, hook_configs
from ..engines.policy import EXPERT_ALGORITHMS, reason_to_leave, reason_to_leave_experts
from .settings import VLLM

_MODELOPT = "vllm.model_executor.layers.quantization.modelopt"
_CONFIGS = ("ModelOptFp8Config", "ModelOptNvFp4Config", "ModelOptMixedPrecisionConfig")
_ACTIVATIONS = {"silu": "swiglu", "relu2_no_mul": "relu2"}


@register_weight_loader_v2_supported_method
class NvrtcLinearMethod(LinearMethod, LinearMethodBase):  # type: ignore[misc]
    engine, parameter_classes = VLLM, parameter


class NvrtcModelOptMoEMethod(ExpertsMethod, FusedMoEMethodBase):  # type: ignore[misc]
    """vLLM's loader looks for ModelOpt in the class's name."""

    engine, parameter_classes = VLLM, parameter

    def __init__(self, name: str, algorithm: str, theirs: Callable[[], Any], config: Any) -> None:
        ExpertsMethod.__init__(self, name, algorithm, theirs)
        FusedMoEMethodBase.__init__(self, config)
        self.activation = _ACTIVATIONS[config.activation.value]

    def uses_weight_scale_2_pattern(self) -> bool:
        return EXPERT_ALGORITHMS[self.algorithm].format == "nvfp4"

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.ours.pack(layer, layer.expert_map)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Tensor:
        """vLLM itself runs the shared experts beside a method like this one."""
        return self.ours(x, topk_ids, topk_weights)


def install(parts: set[str]) -> None:
    require("vllm.model_executor.layers.linear:LinearMethodBase.create_weights", LINEAR_PARAMETERS)
    require("vllm.model_executor.layers.linear:LinearMethodBase.apply", "self layer x bias")
    experts = "vllm.model_executor.layers.fused_moe:FusedMoEMethodBase"
    require(f"{experts}.create_weights", EXPERT_PARAMETERS)
    require(f"{experts}.apply", "self layer x topk_weights topk_ids shared_experts shared_experts_input")
    require(f"{_MODELOPT}:ModelOptMixedPrecisionConfig._resolve_quant_algo", "self prefix")
    configs, layers = [f"{_MODELOPT}:{name}" for name in _CONFIGS], "vllm.model_executor.layers.linear:LinearBase"
    hook_configs(VLLM, configs, partial(_choose, parts), layers, UnquantizedLinearMethod)
    if hasattr(require("vllm.envs"), "VLLM_RELOAD_MODE"):
        wrap("vllm.model_executor.model_loader.reload.direct:_module_refusal", "model", _refuse_direct_reload)


def _choose(parts: set[str], original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    theirs = partial(original, config, layer, prefix)
    if isinstance(layer, RoutedExperts):  # making the engine's method fails where it has no kernel
        if "moe" not in parts or config.is_layer_excluded(prefix) or not (algorithm := _algorithm(config, prefix)):
            return theirs()
        reason = reason_to_leave(VLLM, algorithm, EXPERT_ALGORITHMS, _group_size(config))
        if reason := reason or _reason_in_config(config, prefix) or _reason_in_experts(layer):
            VLLM.keeps(prefix, reason)
            return theirs()
        return NvrtcModelOptMoEMethod(prefix, algorithm, theirs, layer.moe_config)
    method = theirs()
    if "linear" not in parts or not isinstance(method, LinearMethodBase) or isinstance(method, UnquantizedLinearMethod):
        return method
    if reason := _reason_in_config(config, prefix):
        VLLM.keeps(prefix, reason)
        return method
    algorithm = _algorithm(config, prefix)
    return NvrtcLinearMethod.choose(prefix, algorithm, _group_size(config), method, "flashinfer:mm_fp4")


def _algorithm(config: Any, prefix: str) -> Any:
    is_mixed = isinstance(config, modelopt.ModelOptMixedPrecisionConfig)
    return config._resolve_quant_algo(prefix) if is_mixed else config.quant_method


def _group_size(config: Any) -> int:
    return getattr(getattr(config, "nvfp4_config", config), "group_size", 16)


def _reason_in_config(config: Any, prefix: str) -> str | None:
    if prefix.endswith(".markov_w2"):
        return "the model reads single rows of its weight"
    return "online quantisation is on" if getattr(config, "online_quantization_config", None) else None


def _reason_in_experts(layer: Any) -> str | None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    return reason_to_leave_experts(
        {
            f"the activation {config.activation.value}": config.activation.value not in _ACTIVATIONS,
            "a clamped or shifted activation": layer.swiglu_limit or layer.swiglu_alpha or layer.swiglu_beta,
            "biases": config.has_bias,
            "router weights on the input": layer.apply_router_weight_on_input,
            "LoRA": config.is_lora_enabled,
            "load balancing (EPLB)": parallel.enable_eplb,
            f"the all-to-all backend {parallel.all2all_backend}": (
                parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
            ),
        }
    )


def _refuse_direct_reload(original: Callable[..., Any], model: Any) -> Any:
    """That mode writes a checkpoint over the packed tiles' memory. vLLM then reloads layer by layer."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    has_ours = any(isinstance(each, LinearMethod | ExpertsMethod) for each in methods)
    return "nvrtc_kernels" if has_ours else original(model)
