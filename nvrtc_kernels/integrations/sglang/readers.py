"""How each of SGLang's configs quantises a layer."""

from ...checkpoints.algorithms import NATIVE_MXFP4, Algorithm
from ..engines import configs
from ..engines.choice import Reader, Site

CONFIGS = "sglang.srt.layers.quantization"
_LOADED_BY_MODELOPT_S_NAMES = (None, "NVFP4", "W4A16_NVFP4", "FP8")


def _modelopt_fp8(site: Site) -> Algorithm | None:
    return configs.modelopt(site.config, "FP8") if site.config.is_checkpoint_fp8_serialized else Algorithm("online FP8")


def _modelopt_fp4(site: Site) -> Algorithm | None:
    config = site.config
    if not config.is_checkpoint_nvfp4_serialized:
        return Algorithm("online NVFP4")
    return configs.modelopt(config, "NVFP4_AWQ" if config.is_awq else "W4A16_NVFP4" if config.is_w4a16 else "NVFP4")


def _mixed(site: Site) -> Algorithm | None:
    name = site.config.resolve_quant_algo(site.prefix)
    return configs.modelopt(site.config, name) if name in _LOADED_BY_MODELOPT_S_NAMES else Algorithm(name)


def _fp8(site: Site) -> Algorithm | None:
    config = site.config
    if not config.is_checkpoint_fp8_serialized or config.use_mxfp8:
        return Algorithm("SGLang's own layout of MXFP8" if config.use_mxfp8 else "online FP8")
    if site.is_experts and config.is_fp4_experts:
        return Algorithm("SGLang's own layout of MXFP4 experts beside FP8")
    return configs.native_fp8(config)


def _compressed(site: Site) -> Algorithm | None:
    config, names = site.config, [site.prefix]
    if site.is_experts:
        names = [f"{site.prefix}.0.{leaf}_proj" for leaf in ("gate", "up", "down")]
    elif config.linear_fp8_config is not None:
        return configs.native_fp8(config.linear_fp8_config)
    return configs.compressed(config, site.layer, names)


def _mxfp4(site: Site) -> Algorithm | None:
    config = site.config
    is_gpt_oss = site.is_experts and config.is_checkpoint_mxfp4_serialized and not config.fp8_channelwise_layers
    return NATIVE_MXFP4 if is_gpt_oss and site.layer.with_bias else None


READERS: dict[str, Reader] = {
    f"{CONFIGS}.modelopt_quant:ModelOptFp8Config": _modelopt_fp8,
    f"{CONFIGS}.modelopt_quant:ModelOptFp4Config": _modelopt_fp4,
    f"{CONFIGS}.modelopt_quant:ModelOptMixedPrecisionConfig": _mixed,
    f"{CONFIGS}.fp8:Fp8Config": _fp8,
    f"{CONFIGS}.compressed_tensors.compressed_tensors:CompressedTensorsConfig": _compressed,
    f"{CONFIGS}.mxfp4:Mxfp4Config": _mxfp4,
    **{f"{CONFIGS}.awq:{name}Config": configs.awq for name in ("AWQ", "AWQMarlin", "AWQCPU")},
    **{f"{CONFIGS}.gptq:{name}Config": configs.gptq for name in ("GPTQ", "GPTQMarlin", "CPUGPTQ")},
}
