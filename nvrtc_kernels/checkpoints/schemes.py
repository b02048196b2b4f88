"""Which format each layer has, from a config of ModelOpt, compressed-tensors, AWQ, GPTQ, or native FP8 or MXFP4."""

from dataclasses import dataclass
from typing import Any

from ..errors import UnsupportedError
from ..quant.formats import FORMATS
from . import algorithms
from .algorithms import MODELOPT_ALGORITHMS, TRANSPOSED, Algorithm
from .json_files import field, strings
from .names import Rules
from .sources import Source

MODELOPT_FORMATS = tuple(dict.fromkeys(algorithm.format for algorithm in MODELOPT_ALGORITHMS.values()))
# The algorithms that leave activations in 16 bits, by format.
WEIGHT_ONLY = {"nvfp4": "W4A16_NVFP4", "fp8_block": "FP8_PB_WO", "mxfp4": "W4A16_MXFP4"}
# What our own saves say, since ModelOpt has no such algorithm for FP8 or MXFP8.
WEIGHTS_ALONE = "weight_only"


@dataclass(frozen=True)
class Scheme:
    default: Algorithm | None  # of the ordinary linear layers
    listed: Rules[Algorithm]
    excluded: Rules[bool]
    covers_head: bool = True  # whether `default` applies to lm_head

    @property
    def dialect(self) -> str:
        """How its integers are stored, if not as compressed-tensors does it."""
        return self.default.dialect if self.default and self.default.dialect in TRANSPOSED else ""

    def algorithm_of(self, name: str, *, by_default: bool = True) -> Algorithm | None:
        listed = self.listed.get(name)
        found = listed or (self.default if by_default and (self.covers_head or name != "lm_head") else None)
        return None if found is None or self.excluded.get(name) else found

    def format_of(self, name: str, *, by_default: bool = True) -> str | None:
        """One of FORMATS, or else the description of one that no kernel has."""
        return algorithm.format if (algorithm := self.algorithm_of(name, by_default=by_default)) else None


def uniform_scheme(format: str) -> Scheme:
    return Scheme(Algorithm(format), Rules({}), Rules({}))


def _descriptions(source: Source) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """config.json's quantisation entry, and the settings of both files."""
    inline = field(source.config, "quantization_config", dict, None) or field(
        source.text_config, "quantization_config", dict, None
    )
    inline = inline or field(source.config, "compression_config", dict, {})
    return inline, [field(each, "quantization", dict, each) for each in (source.quant_config, inline)]


def quantises_activations(source: Source) -> bool:
    """Whether the checkpoint was made for W4A4 or W8A8."""
    inline, parts = _descriptions(source)
    if inline.get(WEIGHTS_ALONE):
        return False
    if groups := field(inline, "config_groups", dict, {}):
        return any(field(groups, name, dict, {}).get("input_activations") for name in groups)
    entries = [*parts, *(entry for part in parts for entry in field(part, "quantized_layers", dict, {}).values())]
    names = {field(entry, "quant_algo", str, "").upper() for entry in entries if isinstance(entry, dict)}
    return bool(names & MODELOPT_ALGORITHMS.keys() - set(WEIGHT_ONLY.values()))


def has_fp8_kv_cache(source: Source) -> bool:
    """Either file may be the only one to say so."""
    for part in _descriptions(source)[1]:
        scheme = part.get("kv_cache_scheme") or part.get("kv_cache_quant_algo")
        if isinstance(scheme, dict):
            scheme = "FP8" if (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) else None
        if str(scheme).upper() == "FP8":
            return True
    return False


def read_scheme(source: Source) -> Scheme | None:
    """None if the configs describe no quantised weights."""
    inline, parts = _descriptions(source)
    method = field(inline, "quant_method", str, "").lower()
    if any(part.get("weight_scale_encoding") for part in parts):
        raise UnsupportedError("the checkpoint sets weight_scale_encoding; compressed scales are not supported")
    lists = ("exclude_modules", "ignore", "modules_to_not_convert", "ignored_layers")
    excluded = Rules({name: True for part in parts for key in lists for name in strings(part, key)})

    named = {name.upper(): part for part in parts[::-1] if (name := field(part, "quant_algo", str, ""))}
    found = {name: algorithms.modelopt(part) for name, part in named.items()}
    if len({algorithm.format for algorithm in found.values()}) > 1:
        raise ValueError(f"config.json and hf_quant_config.json disagree on quant_algo: {' and '.join(named)}")
    native = _native_experts(source, inline) if method == "fp8" else {}
    if "MIXED_PRECISION" in named:
        layers = {
            name: entry for part in parts[::-1] for name, entry in field(part, "quantized_layers", dict, {}).items()
        }
        if not layers:
            raise ValueError("quant_algo is MIXED_PRECISION, but no quantized_layers are listed")
        listed = Rules({name: algorithms.modelopt(field(layers, name, dict, {})) for name in layers} | native)
        if method == "fp8":  # ModelOpt requantised part of a native FP8 model, and what it ignored is still FP8
            return Scheme(algorithms.native_fp8(inline), listed, Rules({}), covers_head=False)
        return Scheme(None, listed, excluded)
    if found:
        return Scheme(_supported(found.popitem()[1]), Rules({}), excluded)
    if field(inline, "config_groups", dict, {}):
        targets = group_algorithms(inline)
        return Scheme(targets.pop("Linear", None), Rules(targets), excluded)
    if method in ("fp8", "mxfp4"):
        default = algorithms.native_fp8(inline) if method == "fp8" else algorithms.NATIVE_MXFP4
        return Scheme(_supported(default), Rules(native), excluded, covers_head=False)
    if method == "awq":
        return Scheme(_supported(algorithms.awq(inline)), Rules({}), excluded, covers_head=False)
    if method == "gptq":
        return _gptq_scheme(inline)
    if method not in ("", "modelopt", "compressed-tensors"):
        raise UnsupportedError(
            f"quant_method {method} is not supported; ModelOpt, compressed-tensors, awq, gptq, fp8 and mxfp4 are"
        )
    return None


def _native_experts(source: Source, inline: dict[str, Any]) -> dict[str, Algorithm]:
    """Some native FP8 checkpoints, such as DeepSeek V4's, keep their routed experts in MXFP4."""
    dtypes = source.text_config.get("expert_dtype"), inline.get("expert_dtype"), inline.get("store_dtype")
    return {r"re:.*\.experts\.": algorithms.NATIVE_MXFP4} if "fp4" in dtypes or "mxfp4" in dtypes else {}


def _gptq_scheme(settings: dict[str, Any]) -> Scheme:
    """Each key of `dynamic` is a regular expression. One that starts with -: leaves layers unquantised."""
    default, dynamic = _supported(algorithms.gptq(settings)), field(settings, "dynamic", dict, {})
    listed, excluded = {}, {}
    for key in dynamic:
        if key.startswith("-:"):
            excluded[f"re:{key[2:]}"] = True
        else:
            listed[f"re:{key.removeprefix('+:')}"] = algorithms.gptq(settings | field(dynamic, key, dict, {}))
    return Scheme(default, Rules(listed), Rules(excluded), field(settings, "lm_head", bool, False))


def group_algorithms(config: dict[str, Any]) -> dict[str, Algorithm]:
    """That of each target of compressed-tensors' groups."""
    groups, targets = field(config, "config_groups", dict, {}), dict[str, Algorithm]()
    for group in (field(groups, name, dict, {}) for name in groups):
        if field(group, "weights", dict, None):
            targets |= dict.fromkeys(strings(group, "targets"), algorithms.compressed(group))
    return targets


def _supported(algorithm: Algorithm) -> Algorithm:
    if (format := algorithm.format) not in FORMATS:
        known = f"; the supported algorithms are {', '.join(MODELOPT_ALGORITHMS)}" * format.startswith("quant_algo")
        raise UnsupportedError(f"{format} is not supported{known}")
    return algorithm
