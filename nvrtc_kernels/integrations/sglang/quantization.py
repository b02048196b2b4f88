"""Our methods for the linear layers and experts of SGLang's ModelOpt configs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.layers import linear, parameter
from sglang.srt.layers.moe import MoeRunnerBackend, get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import modelopt_quant as modelopt
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec, get_lora

from ..engines.engine import require
from ..engines.methods import EXPERT_PARAMETERS, LINEAR_PARAMETERS, ExpertsMethod, LinearMethod, hook_configs
from ..engines.policy import EXPERT_ALGORITHMS, reason_to_leave, reason_to_leave_experts
from .settings import SGLANG

_BASES = "sglang.srt.layers.quantization.base_config"
_MODELOPT = "sglang.srt.layers.quantization.modelopt_quant"
_CONFIGS = ("ModelOptFp8Config", "ModelOptFp4Config", "ModelOptMixedPrecisionConfig")
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_ACTIVATIONS = {("silu", True): "swiglu", ("relu2", False): "relu2"}  # by name and whether it is gated


class NvrtcLinearMethod(LinearMethod, LinearMethodBase):  # type: ignore[misc]
    engine, parameter_classes = SGLANG, parameter

    def _scalars(self, parameter: Any) -> Any:
        parameter.needs_scalar_to_array = True
        return parameter


class NvrtcModelOptFp8MoEMethod(ExpertsMethod, FusedMoEMethodBase):  # type: ignore[misc]
    """SGLang's loader looks for ModelOpt in the class's name."""

    engine, parameter_classes = SGLANG, parameter
    load_up_proj_weight_first = False
    # As for this runner, SGLang routes first, gives local ids, and leaves routed_scaling_factor to us.
    _moe_runner_backend = MoeRunnerBackend.TRITON

    def __init__(self, name: str, algorithm: str, theirs: Callable[[], Any], config: Any, experts: Any) -> None:
        ExpertsMethod.__init__(self, name, algorithm, theirs)
        self.quant_config, self.activation = config, _ACTIVATIONS[experts.activation, experts.is_gated]

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def get_moe_runner_backend(self, layer: Any) -> Any:
        return self._moe_runner_backend

    def process_weights_after_loading(self, layer: Any) -> None:
        self.ours.pack(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        y = self.ours(x, routes.topk_ids, routes.topk_weights, self.moe_runner_config.routed_scaling_factor)
        return StandardCombineInput(hidden_states=y)


class NvrtcModelOptFp4MoEMethod(NvrtcModelOptFp8MoEMethod, modelopt.ModelOptNvFp4FusedMoEMethod):  # type: ignore[misc]
    """The loader tells NVFP4's scales from FP8's by the second base class."""

    _moe_runner_backend = MoeRunnerBackend.MARLIN
    enable_flashinfer_trtllm_moe = use_flashinfer_trtllm_weight_layout = False


def install(parts: set[str]) -> None:
    require(f"{_BASES}:LinearMethodBase.create_weights", LINEAR_PARAMETERS)
    require(f"{_BASES}:LinearMethodBase.apply", "self layer x bias")
    require(f"{_BASES}:FusedMoEMethodBase.create_weights", EXPERT_PARAMETERS)
    require(f"{_BASES}:FusedMoEMethodBase.create_moe_runner", "self layer moe_runner_config")
    require(f"{_BASES}:FusedMoEMethodBase.get_moe_runner_backend", "self layer")
    require(f"{_BASES}:FusedMoEMethodBase.apply", "self layer dispatch_output")
    require(f"{_MODELOPT}:ModelOptMixedPrecisionConfig.resolve_quant_algo", "self prefix")
    configs, layers = [f"{_MODELOPT}:{name}" for name in _CONFIGS], "sglang.srt.layers.linear:LinearBase"
    hook_configs(SGLANG, configs, partial(_choose, parts), layers, UnquantizedLinearMethod)
    if NvrtcLinearMethod.__name__ not in linear.WEIGHT_LOADER_V2_SUPPORTED:
        linear.WEIGHT_LOADER_V2_SUPPORTED.append(NvrtcLinearMethod.__name__)


def _choose(parts: set[str], original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    theirs = partial(original, config, layer, prefix)
    if isinstance(layer, FusedMoE):  # making the engine's method fails where it has no kernel
        if "moe" not in parts or config.is_layer_excluded(prefix) or not (algorithm := _algorithm(config, prefix)):
            return theirs()
        reason = reason_to_leave(SGLANG, algorithm, EXPERT_ALGORITHMS, _group_size(config))
        if reason := reason or _reason_in_experts(layer):
            SGLANG.keeps(prefix, reason)
            return theirs()
        kind = NvrtcModelOptFp8MoEMethod if algorithm == "FP8" else NvrtcModelOptFp4MoEMethod
        return kind(prefix, algorithm, theirs, getattr(config, "nvfp4_config", config), layer.moe_runner_config)
    if "linear" in parts and isinstance(config, modelopt.ModelOptMixedPrecisionConfig):
        # Some of SGLang's models, Llama among them, don't declare these, and would leave them unquantised.
        config.packed_modules_mapping = _FUSED | (config.packed_modules_mapping or {})
    method = theirs()
    if "linear" not in parts or not isinstance(method, LinearMethodBase) or isinstance(method, UnquantizedLinearMethod):
        return method
    if (algorithm := _algorithm(config, prefix)) not in EXPERT_ALGORITHMS:  # SGLang loads those under other names
        SGLANG.keeps(prefix, f"the plugin does not serve {algorithm}")
        return method
    return NvrtcLinearMethod.choose(prefix, algorithm, _group_size(config), method, f"{_MODELOPT}:flashinfer_fp4_gemm")


def _algorithm(config: Any, prefix: str) -> Any:
    if isinstance(config, modelopt.ModelOptMixedPrecisionConfig):
        return config.resolve_quant_algo(prefix)
    if isinstance(config, modelopt.ModelOptFp8Config):
        return "FP8" if config.is_checkpoint_fp8_serialized else "online FP8"
    if not config.is_checkpoint_nvfp4_serialized:
        return "online NVFP4"
    return "NVFP4_AWQ" if config.is_awq else "W4A16_NVFP4" if config.is_w4a16 else "NVFP4"


def _group_size(config: Any) -> int:
    return getattr(getattr(config, "nvfp4_config", config), "group_size", 16)


def _reason_in_experts(layer: Any) -> str | None:
    config, runner, all_to_all = layer.moe_runner_config, get_moe_runner_backend(), get_moe_a2a_backend()
    clamps = config.swiglu_limit, config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    return reason_to_leave_experts(
        {
            f"the activation {config.activation}": (config.activation, config.is_gated) not in _ACTIVATIONS,
            "a clamped or shifted activation": any(clamps),
            "biases": layer.with_bias,
            "router weights on the input": config.apply_router_weight_on_input,
            "outputs that are not summed": config.no_combine,
            "LoRA": get_lora().enable_lora,
            "load balancing (EPLB)": get_exec().moe.enable_eplb,
            "offloading": get_exec().moe.enable_paged_experts or get_exec().moe.kt_weight_path,
            f"the runner backend {runner.value}": not (runner.is_auto() or runner.is_triton() or runner.is_marlin()),
            f"the all-to-all backend {all_to_all.value}": not all_to_all.is_none(),
        }
    )
