"""Our methods for SGLang's linear layers and experts, and the layers that get them."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

from sglang.srt.layers import linear, parameter
from sglang.srt.layers.moe import MoeRunnerBackend, get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import modelopt_quant as modelopt
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedFusedMoEMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import get_exec, get_lora

from ...checkpoints.algorithms import MODELOPT_ALGORITHMS, Algorithm
from ...quant.formats import FORMATS
from ..engines.choice import Chooser, Reader, Site
from ..engines.engine import require
from ..engines.layers import Function
from ..engines.methods import EXPERT_PARAMETERS, LINEAR_PARAMETERS, ExpertsMethod, LinearMethod, has_modelopt_loader
from ..engines.policy import reason_to_leave_experts
from .readers import CONFIGS, READERS
from .settings import SGLANG

_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
# By name and whether it is gated.
_ACTIVATIONS = {("silu", True): "swiglu", ("gelu_tanh", True): "geglu", ("relu2", False): "relu2"}


class _Loading:
    engine, parameter_classes = SGLANG, parameter

    def _scalars(self, parameter: Any) -> Any:
        parameter.needs_scalar_to_array = True
        return parameter


class NvrtcLinearMethod(_Loading, LinearMethod, LinearMethodBase):  # type: ignore[misc]
    def _note_blocks(self, layer: Any, block: list[int] | None) -> None:
        super()._note_blocks(layer, block)
        if block and block != getattr(self.quant_config, "weight_block_size", None):  # where SGLang's loader looks
            self.quant_config = copy.copy(self.quant_config)
            self.quant_config.weight_block_size = block


class NvrtcW4A16HeadMethod(NvrtcLinearMethod, modelopt.ModelOptNvFp4A16LinearMethod):  # type: ignore[misc]
    """SGLang lets a draft's head lack its input_scale only if its method is of the second base class."""


class NvrtcMoEMethod(_Loading, ExpertsMethod, FusedMoEMethodBase):  # type: ignore[misc]
    load_up_proj_weight_first = False
    # As for this runner, SGLang routes first, gives local ids, and leaves routed_scaling_factor to us.
    _moe_runner_backend = MoeRunnerBackend.TRITON

    def __init__(self, site: Site, algorithm: Algorithm, config: Any, theirs: Callable[[], Any]) -> None:
        ExpertsMethod.__init__(self, site.prefix, algorithm, config, theirs)
        given, self.ranks = site.layer.moe_runner_config, site.layer.moe_tp_size
        activation = "swiglu_oai" if given.gemm1_alpha else _ACTIVATIONS[given.activation, given.is_gated]
        self.function = Function(
            activation,
            given.gemm1_clamp_limit or given.swiglu_limit or None,
            "weight_bias" * site.layer.with_bias,
            bool(given.gemm1_alpha and getattr(given, "gate_up_interleaved", True)),
            given.apply_router_weight_on_input,
        )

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


class NvrtcModelOptFp8MoEMethod(NvrtcMoEMethod):
    """SGLang's loader looks for ModelOpt in the class's name."""


class NvrtcModelOptFp4MoEMethod(NvrtcMoEMethod, modelopt.ModelOptNvFp4FusedMoEMethod):  # type: ignore[misc]
    """The loader tells NVFP4's scales from FP8's by the second base class."""

    _moe_runner_backend = MoeRunnerBackend.MARLIN
    enable_flashinfer_trtllm_moe = use_flashinfer_trtllm_weight_layout = False


class _Chooser(Chooser):
    engine, mm_fp4 = SGLANG, f"{CONFIGS}.modelopt_quant:flashinfer_fp4_gemm"
    linear_classes, experts_class = (linear.LinearBase, ParallelLMHead), FusedMoE
    unquantized = UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod
    readers: ClassVar[dict[str, Reader]] = READERS

    def _ask(self, original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> tuple[bool, Any]:
        if isinstance(config, modelopt.ModelOptMixedPrecisionConfig):
            # Some of SGLang's models, Llama among them, don't declare these, and would leave them unquantised.
            config.packed_modules_mapping = _FUSED | (config.packed_modules_mapping or {})
        return super()._ask(original, config, layer, prefix)

    def reason_in_layer(self, site: Site, algorithm: Algorithm) -> str | None:
        format = FORMATS.get(algorithm.format)
        if site.prefix.endswith(".kv_b_proj") and format and format.whole_row:
            return "the model reads its weight itself"
        return _reason_in_experts(site.layer) if site.is_experts else None

    def our_method(self, site: Site, algorithm: Algorithm, theirs: Callable[[], Any]) -> Any:
        config = getattr(site.method, "quant_config", getattr(site.config, "nvfp4_config", site.config))  # models ask
        if not site.is_experts:
            is_head = isinstance(site.layer, ParallelLMHead) and algorithm == MODELOPT_ALGORITHMS["W4A16_NVFP4"]
            return (NvrtcW4A16HeadMethod if is_head else NvrtcLinearMethod)(site.prefix, algorithm, config, theirs)
        named = NvrtcModelOptFp8MoEMethod if algorithm.format == "fp8" else NvrtcModelOptFp4MoEMethod
        return (named if has_modelopt_loader(algorithm) else NvrtcMoEMethod)(site, algorithm, config, theirs)


def install(parts: set[str]) -> None:
    require(f"{CONFIGS}.base_config:LinearMethodBase.create_weights", LINEAR_PARAMETERS)
    require(f"{CONFIGS}.base_config:LinearMethodBase.apply", "self layer x bias")
    experts = f"{CONFIGS}.base_config:FusedMoEMethodBase"
    require(f"{experts}.create_weights", EXPERT_PARAMETERS)
    require(f"{experts}.create_moe_runner", "self layer moe_runner_config")
    require(f"{experts}.get_moe_runner_backend", "self layer")
    require(f"{experts}.apply", "self layer dispatch_output")
    require(f"{CONFIGS}.modelopt_quant:ModelOptMixedPrecisionConfig.resolve_quant_algo", "self prefix")
    _Chooser(parts).install()
    for kind in (NvrtcLinearMethod, NvrtcW4A16HeadMethod):
        if kind.__name__ not in linear.WEIGHT_LOADER_V2_SUPPORTED:
            linear.WEIGHT_LOADER_V2_SUPPORTED.append(kind.__name__)


def _reason_in_experts(layer: Any) -> str | None:
    config, runner, all_to_all = layer.moe_runner_config, get_moe_runner_backend(), get_moe_a2a_backend()
    shift = config.gemm1_alpha, config.gemm1_beta, bool(config.gemm1_clamp_limit)
    is_usual = shift in ((None, None, False), (1.702, None, True), (1.702, 1, True))
    is_on_input = config.apply_router_weight_on_input and config.top_k > 1
    return reason_to_leave_experts(
        {
            f"the activation {config.activation}": (config.activation, config.is_gated) not in _ACTIVATIONS,
            f"an alpha and a beta of {shift[:2]} with a limit of {config.gemm1_clamp_limit}": not is_usual,
            "several router weights on the input": is_on_input,
            "outputs that are not summed": config.no_combine,
            "LoRA": get_lora().enable_lora,
            "load balancing (EPLB)": get_exec().moe.enable_eplb,
            "offloading": get_exec().moe.enable_paged_experts or get_exec().moe.kt_weight_path,
            f"the runner backend {runner.value}": not (runner.is_auto() or runner.is_triton() or runner.is_marlin()),
            f"the all-to-all backend {all_to_all.value}": not all_to_all.is_none(),
        }
    )
