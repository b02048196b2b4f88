"""Our methods for vLLM's linear layers and experts, and the layers that get them."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from ...checkpoints.algorithms import Algorithm
from ..engines.choice import Chooser, Reader, Site
from ..engines.engine import require, wrap
from ..engines.layers import Function
from ..engines.methods import EXPERT_PARAMETERS, LINEAR_PARAMETERS, ExpertsMethod, LinearMethod, has_modelopt_loader
from ..engines.policy import reason_to_leave_experts
from .readers import CONFIGS, LATE_READERS, READERS
from .settings import VLLM

_ACTIVATIONS = {"silu": "swiglu", "gelu_tanh": "geglu", "relu2_no_mul": "relu2"}
_ACTIVATIONS |= dict.fromkeys(("swigluoai", "swigluoai_uninterleave"), "swiglu_oai")


@register_weight_loader_v2_supported_method
class NvrtcLinearMethod(LinearMethod, LinearMethodBase):  # type: ignore[misc]
    engine, parameter_classes = VLLM, parameter


class NvrtcMoEMethod(ExpertsMethod, FusedMoEMethodBase):  # type: ignore[misc]
    engine, parameter_classes = VLLM, parameter

    def __init__(self, site: Site, algorithm: Algorithm, theirs: Callable[[], Any]) -> None:
        ExpertsMethod.__init__(self, site.prefix, algorithm, site.config, theirs)
        FusedMoEMethodBase.__init__(self, config := site.layer.moe_config)
        name, self.ranks = config.activation.value, config.tp_size
        limit = 7.0 if name == "swigluoai" else site.layer.swiglu_limit or None  # its kernel has that one built in
        layout = "bias" * config.has_bias, name == "swigluoai"
        self.function = Function(_ACTIVATIONS[name], limit, *layout, site.layer.apply_router_weight_on_input)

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


class NvrtcModelOptMoEMethod(NvrtcMoEMethod):
    """vLLM's loader looks for ModelOpt in the class's name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return self.algorithm.format == "nvfp4"


class _Chooser(Chooser):
    engine, mm_fp4 = VLLM, "flashinfer:mm_fp4"
    linear_classes, experts_class = (LinearBase, ParallelLMHead), RoutedExperts
    unquantized = UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod
    readers: ClassVar[dict[str, Reader]] = READERS
    late_readers: ClassVar[dict[str, Reader]] = LATE_READERS

    def reason_in_layer(self, site: Site, algorithm: Algorithm) -> str | None:
        if getattr(site.config, "online_quantization_config", None):
            return "online quantisation is on"
        return _reason_in_experts(site.layer) if site.is_experts else None

    def our_method(self, site: Site, algorithm: Algorithm, theirs: Callable[[], Any]) -> Any:
        if not site.is_experts:
            return NvrtcLinearMethod(site.prefix, algorithm, site.config, theirs)
        return (NvrtcModelOptMoEMethod if has_modelopt_loader(algorithm) else NvrtcMoEMethod)(site, algorithm, theirs)


def install(parts: set[str]) -> None:
    require("vllm.model_executor.layers.linear:LinearMethodBase.create_weights", LINEAR_PARAMETERS)
    require("vllm.model_executor.layers.linear:LinearMethodBase.apply", "self layer x bias")
    experts = "vllm.model_executor.layers.fused_moe:FusedMoEMethodBase"
    require(f"{experts}.create_weights", EXPERT_PARAMETERS)
    require(f"{experts}.apply", "self layer x topk_weights topk_ids shared_experts shared_experts_input")
    require(f"{CONFIGS}.modelopt:ModelOptMixedPrecisionConfig._resolve_quant_algo", "self prefix")
    _Chooser(parts).install()
    if hasattr(require("vllm.envs"), "VLLM_RELOAD_MODE"):
        wrap("vllm.model_executor.model_loader.reload.direct:_module_refusal", "model", _refuse_direct_reload)


def _reason_in_experts(layer: Any) -> str | None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    name, shift = config.activation.value, (layer.swiglu_alpha, layer.swiglu_beta)
    is_usual = shift == (1.702, 1) if name == "swigluoai_uninterleave" else shift in ((None, None), (1, 0))
    return reason_to_leave_experts(
        {
            f"the activation {name}": name not in _ACTIVATIONS,
            f"{name} with an alpha and a beta of {shift}": not is_usual and name != "swigluoai",
            "several router weights on the input": layer.apply_router_weight_on_input and config.experts_per_token > 1,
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
