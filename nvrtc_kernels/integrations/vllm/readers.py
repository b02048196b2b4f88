"""How each of vLLM's configs quantises a layer."""

from ...checkpoints.algorithms import NATIVE_MXFP4, Algorithm
from ..engines import configs
from ..engines.choice import Reader, Site

CONFIGS = "vllm.model_executor.layers.quantization"


def _modelopt(site: Site) -> Algorithm | None:
    return configs.modelopt(site.config, site.config.quant_method)


def _mixed(site: Site) -> Algorithm | None:
    return configs.modelopt(site.config, site.config._resolve_quant_algo(site.prefix))


def _fp8(site: Site) -> Algorithm | None:
    if not site.config.is_checkpoint_fp8_serialized:
        return Algorithm("online FP8")
    has_fp4_experts = site.is_experts and getattr(site.config, "store_dtype", None) == "mxfp4"
    return NATIVE_MXFP4 if has_fp4_experts else configs.native_fp8(site.config)


def _deepseek_v4(site: Site) -> Algorithm | None:
    if site.is_experts and site.config.expert_dtype == "fp4":
        return configs.modelopt(None, site.config.moe_quant_algo) or NATIVE_MXFP4
    return _fp8(site)


def _compressed(site: Site) -> Algorithm | None:
    layer, names = site.layer, [site.prefix]
    if site.is_experts:
        leaves = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [f"{site.prefix}.0.{leaf}" for leaf in leaves if leaf]
    return configs.compressed(site.config, layer, names)


READERS: dict[str, Reader] = {
    f"{CONFIGS}.modelopt:ModelOptFp8Config": _modelopt,
    f"{CONFIGS}.modelopt:ModelOptNvFp4Config": _modelopt,
    f"{CONFIGS}.modelopt:ModelOptMxFp8Config": lambda site: configs.modelopt(site.config, "MXFP8"),
    f"{CONFIGS}.modelopt:ModelOptMixedPrecisionConfig": _mixed,
    f"{CONFIGS}.fp8:Fp8Config": _fp8,
    f"{CONFIGS}.compressed_tensors.compressed_tensors:CompressedTensorsConfig": _compressed,
    f"{CONFIGS}.auto_awq:AutoAWQConfig": configs.awq,
    f"{CONFIGS}.auto_gptq:AutoGPTQConfig": configs.gptq,
    f"{CONFIGS}.mxfp4:GptOssMxfp4Config": lambda site: NATIVE_MXFP4 if site.is_experts else None,
}
LATE_READERS: dict[str, Reader] = {"vllm.models.deepseek_v4.quant_config:DeepseekV4FP8Config": _deepseek_v4}
