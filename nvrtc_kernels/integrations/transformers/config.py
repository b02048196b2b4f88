"""Which checkpoints this integration loads, and the config that it keeps for them."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.json_files import field, read_object
from ...checkpoints.schemes import MODELOPT_FORMATS, WEIGHT_ONLY, group_algorithms
from ...checkpoints.sources import QUANT_FILE

METHOD = "modelopt"
CLAIMS_ALL = ContextVar("claims_all", default=False)  # true inside load()
_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "revision", "local_files_only", "subfolder")


class ModelOptConfig(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, kept as it is written."""

    quant_method: Any = METHOD  # picks the quantiser, whatever the checkpoint's own method

    def __init__(self, /, **values: Any) -> None:
        self.values = {"quant_method": METHOD} | values

    def to_dict(self) -> dict[str, Any]:
        return dict(self.values)


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def algorithm_of(format: str, per_row: bool, has_input_scale: bool) -> str:
    if format == "fp8":
        return "FP8_PER_CHANNEL_PER_TOKEN" if per_row else "FP8"
    return "NVFP4" if format == "nvfp4" and has_input_scale else WEIGHT_ONLY.get(format, format.upper())


def needs_own_loader(values: dict[str, Any]) -> str | None:
    """What a compressed-tensors config has that only its own loader can apply."""
    if values.get("transform_config"):
        return "transforms"
    if (status := values.get("quantization_status", "compressed")) != "compressed":
        return f"the quantization_status {status}"
    return "sparse storage" if field(values, "sparsity_config", dict, {}).get("format", "dense") != "dense" else None


def _is_nvfp4(values: dict[str, Any]) -> bool:
    formats = {algorithm.format for algorithm in group_algorithms(values).values()}
    return "nvfp4" in formats and formats <= set(MODELOPT_FORMATS) and not needs_own_loader(values)


def claim_checkpoints() -> None:
    """Takes ModelOpt's checkpoints and those of other methods that hold NVFP4. Only load() takes others."""
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = ModelOptConfig
    _claim("compressed-tensors", _is_nvfp4)
    _claim("fp8", lambda values: "quant_algo" in values)  # a native FP8 model that ModelOpt requantised
    for method in ("awq", "gptq", "mxfp4"):
        _claim(method, lambda values: False)
    _read_quant_file_with_config()


def _claim(method: str, is_ours: Callable[[dict[str, Any]], bool]) -> None:
    theirs: Any = AUTO_QUANTIZATION_CONFIG_MAPPING[method]

    def from_dict(_: type, values: dict[str, Any], *args: Any, **options: Any) -> Any:
        return (ModelOptConfig if CLAIMS_ALL.get() or is_ours(values) else theirs).from_dict(values, *args, **options)

    AUTO_QUANTIZATION_CONFIG_MAPPING[method] = type(theirs.__name__, (theirs,), {"from_dict": classmethod(from_dict)})


def _read_quant_file_with_config() -> None:
    """Many checkpoints are described only in hf_quant_config.json, and transformers has no hook that sees it."""
    read_config = PreTrainedConfig.get_config_dict.__func__  # type: ignore[attr-defined]

    def get_config_dict(cls: type, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        place, hub = pretrained_model_name_or_path, hub_options(options)
        config, rest = read_config(cls, place, **options)
        inline = config.get("quantization_config") or {}
        if not isinstance(inline, dict):
            raise ValueError(f"the quantization_config of {place} must be an object, not {str(inline)[:80]!r}")
        if CLAIMS_ALL.get() and isinstance(inline.get("quant_method"), str):
            inline["quant_method"] = inline["quant_method"].lower()
        if config and not inline.get("quant_method") and not options.get("gguf_file"):
            described = "quant_algo" in inline or "quantization" in inline
            if values := inline if described else not inline and _quant_file(place, hub):
                config["quantization_config"] = values | {"quant_method": METHOD}
        return config, rest

    PreTrainedConfig.get_config_dict = classmethod(get_config_dict)  # type: ignore[assignment, method-assign]


def _quant_file(place: str | os.PathLike[str], hub: dict[str, Any]) -> dict[str, Any]:
    path = cached_file(
        os.path.dirname(place) or "." if os.path.isfile(place) else place,
        QUANT_FILE,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
    values = read_object(Path(path)) if path else {}
    settings: dict[str, Any] = field(values, "quantization", dict, values)
    return settings
