"""load(), which takes the checkpoints that the bare import leaves to transformers' own loaders too."""

import os
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from ...checkpoints.schemes import read_scheme
from ...checkpoints.sources import Source
from ...errors import UnsupportedError
from .config import CLAIMS_ALL, hub_options, needs_own_loader
from .quantizer import ModelOptQuantizer


def load(path: str | os.PathLike[str], **options: Any) -> Any:
    """AutoModelForCausalLM.from_pretrained through our loader. It refuses a checkpoint that is not for that loader."""
    config, _ = PreTrainedConfig.get_config_dict(path, **hub_options(options))
    if not config:
        raise ValueError(f"{os.fspath(path)} has no config.json, which gives the model's dimensions")
    source = Source(config, {})
    if read_scheme(source) is None:
        raise UnsupportedError(f"the config of {os.fspath(path)} names no quantised layer; see quantize_model")
    if cause := needs_own_loader(
        config.get("quantization_config") or source.text_config.get("quantization_config", {})
    ):
        raise UnsupportedError(f"cannot load {os.fspath(path)}: only compressed-tensors' own loader applies {cause}")
    token = CLAIMS_ALL.set(True)
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(path, **{"use_kernels": False} | options)
    finally:
        CLAIMS_ALL.reset(token)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if not isinstance(getattr(model, "hf_quantizer", None), ModelOptQuantizer):
        raise UnsupportedError(
            f"cannot load {os.fspath(path)}: transformers found no quantization_config in its config"
        )
    return loaded
