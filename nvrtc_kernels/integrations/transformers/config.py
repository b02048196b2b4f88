"""Which checkpoints this integration loads, and the config that it keeps for them."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.json_files import field, read_object
from ...checkpoints.schemes import WEIGHT_ONLY, group_formats
from ...checkpoints.sources import QUANT_FILE
from ...quant.formats import FORMATS

METHOD = "modelopt"
_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "revision", "local_files_only", "subfolder")


class ModelOptConfig(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, kept as it is written."""

    quant_method: Any = METHOD  # picks the quantiser, whatever the checkpoint's own method

    def __init__(self, /, **values: Any) -> None:
        self.values = {"quant_method": METHOD} | values

    def to_dict(self) -> dict[str, Any]:
        return dict(self.values)


def algorithm_of(format: str, per_row: bool, has_input_scale: bool) -> str:
    if format == "fp8":
        return "FP8_PER_CHANNEL_PER_TOKEN" if per_row else "FP8"
    return "NVFP4" if format == "nvfp4" and has_input_scale else WEIGHT_ONLY.get(format, format.upper())


def _is_nvfp4(values: dict[str, Any]) -> bool:
    """Whether a compressed-tensors config has NVFP4, and nothing that only its own loader can apply."""
    formats = set(group_formats(values).values())
    plain = not values.get("transform_config") and values.get("quantization_status", "compressed") == "compressed"
    stored_densely = field(values, "sparsity_config", dict, {}).get("format", "dense") == "dense"
    return "nvfp4" in formats and formats <= FORMATS.keys() and plain and stored_densely


def claim_checkpoints() -> None:
    """Takes ModelOpt's checkpoints and those of other methods that hold NVFP4. All others keep their loaders."""
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = ModelOptConfig
    _claim("compressed-tensors", _is_nvfp4)
    _claim("fp8", lambda values: "quant_algo" in values)  # a native FP8 model that ModelOpt requantised
    _read_quant_file_with_config()


def _claim(method: str, is_ours: Any) -> None:
    theirs: Any = AUTO_QUANTIZATION_CONFIG_MAPPING[method]

    def from_dict(_: type, values: dict[str, Any], *args: Any, **options: Any) -> Any:
        return (ModelOptConfig if is_ours(values) else theirs).from_dict(values, *args, **options)

    AUTO_QUANTIZATION_CONFIG_MAPPING[method] = type(theirs.__name__, (theirs,), {"from_dict": classmethod(from_dict)})


def _read_quant_file_with_config() -> None:
    """Many checkpoints are described only in hf_quant_config.json, and transformers has no hook that sees it."""
    read_config = PreTrainedConfig.get_config_dict.__func__  # type: ignore[attr-defined]

    def get_config_dict(cls: type, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        place, hub = pretrained_model_name_or_path, {name: options[name] for name in _HUB_OPTIONS if name in options}
        config, rest = read_config(cls, place, **options)
        inline = config.get("quantization_config") or {}
        if not isinstance(inline, dict):
            raise ValueError(f"the quantization_config of {place} must be an object, not {str(inline)[:80]!r}")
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
