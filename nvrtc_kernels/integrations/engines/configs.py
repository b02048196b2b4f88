"""The engines' quantisation configs, as settings that checkpoints/algorithms.py reads. Both name their fields alike."""

from collections.abc import Sequence
from typing import Any

from ...checkpoints import algorithms
from ...checkpoints.algorithms import Algorithm
from .choice import Site


def modelopt(config: Any, name: str | None) -> Algorithm | None:
    group = getattr(getattr(config, "nvfp4_config", config), "group_size", None) if "NVFP4" in str(name) else None
    return algorithms.modelopt({"quant_algo": name, "group_size": group}) if name else None


def native_fp8(config: Any) -> Algorithm:
    block = config.weight_block_size and list(config.weight_block_size)
    return algorithms.native_fp8({"activation_scheme": config.activation_scheme, "weight_block_size": block})


def awq(site: Site) -> Algorithm:
    config = site.config
    version = getattr(config, "full_config", {}).get("version")
    return algorithms.awq({"bits": config.weight_bits, "group_size": config.group_size, "version": version})


def gptq(site: Site) -> Algorithm:
    """The engine's own method has a copy of the config with this layer's `dynamic` overrides."""
    config = site.config
    own: Any = each if type(each := getattr(site.method, "quant_config", None)) is type(config) else config
    settings = {name: getattr(own, name, None) for name in ("group_size", "desc_act", "checkpoint_format")}
    settings |= {"bits": own.weight_bits, "sym": getattr(own, "is_sym", None)}
    given = {name: value for name, value in settings.items() if value not in (None, "")}
    return algorithms.gptq(getattr(config, "full_config", {}) | given)


def compressed(config: Any, layer: Any, names: Sequence[str]) -> Algorithm | None:
    """`names` are the layer's, or those of its first expert's projections."""
    if getattr(config, "transform_config", None) or getattr(config, "sparsity_scheme_map", None):
        return Algorithm("compressed-tensors' transforms or sparsity")
    first, *others = (config.get_scheme_dict(layer, name) for name in names)
    if any(other != first for other in others):
        return Algorithm("experts whose projections differ in format")
    if not first or not first.get("weights"):
        return None
    if first.get("output_activations"):
        return Algorithm("quantised outputs")
    parts = {name: first[name].model_dump(mode="json") for name in ("weights", "input_activations") if first.get(name)}
    return algorithms.compressed(parts)
