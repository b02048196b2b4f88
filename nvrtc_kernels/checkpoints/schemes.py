"""Which format each layer has, from a config of ModelOpt, compressed-tensors, AWQ, GPTQ, or native FP8 or MXFP4."""

from dataclasses import dataclass
from typing import Any

from ..errors import UnsupportedError
from ..quant.formats import FORMATS
from . import integers
from .json_files import field, strings
from .names import Rules
from .sources import Source

# The formats of compressed-tensors' float weights, by their bits and their group size.
_FLOAT_GROUPS = {(4, 16): "nvfp4", (8, 0): "fp8", (4, 32): "mxfp4", (8, 32): "mxfp8"}
# Names match exactly: NVFP4_AWQ and W4A8_NVFP4_FP8 are other formats.
_ALGORITHMS = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8_block",
    "FP8_BLOCK_SCALES": "fp8_block",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "MXFP8": "mxfp8",
}
MODELOPT_FORMATS = tuple(dict.fromkeys(_ALGORITHMS.values()))
# The algorithms that leave activations in 16 bits, by format.
WEIGHT_ONLY = {"nvfp4": "W4A16_NVFP4", "fp8_block": "FP8_PB_WO", "mxfp4": "W4A16_MXFP4"}
# What our own saves say, since ModelOpt has no such algorithm for FP8 or MXFP8.
WEIGHTS_ALONE = "weight_only"


@dataclass(frozen=True)
class Scheme:
    """A format is one of FORMATS, or else the description of one that no kernel has."""

    default: str | None  # of the ordinary linear layers
    listed: Rules[str]
    excluded: Rules[bool]
    covers_head: bool = True  # whether `default` applies to lm_head
    dialect: str = ""  # how its integers are stored, if not as compressed-tensors does it

    def format_of(self, name: str, *, by_default: bool = True) -> str | None:
        listed = self.listed.get(name)
        format = listed or (self.default if by_default and (self.covers_head or name != "lm_head") else None)
        return None if format is None or self.excluded.get(name) else format


def uniform_scheme(format: str) -> Scheme:
    return Scheme(format, Rules({}), Rules({}))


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
    algorithms = {field(entry, "quant_algo", str, "").upper() for entry in entries if isinstance(entry, dict)}
    return bool(algorithms & _ALGORITHMS.keys() - set(WEIGHT_ONLY.values()))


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

    algorithms = {algorithm.upper(): part for part in parts[::-1] if (algorithm := field(part, "quant_algo", str, ""))}
    formats = {name if name == "MIXED_PRECISION" else _modelopt_format(part) for name, part in algorithms.items()}
    if len(formats) > 1:
        raise ValueError(f"config.json and hf_quant_config.json disagree on quant_algo: {' and '.join(algorithms)}")
    if formats == {"MIXED_PRECISION"}:
        layers = {
            name: entry for part in parts[::-1] for name, entry in field(part, "quantized_layers", dict, {}).items()
        }
        if not layers:
            raise ValueError("quant_algo is MIXED_PRECISION, but no quantized_layers are listed")
        listed = Rules({name: _modelopt_format(field(layers, name, dict, {})) for name in layers})
        if method == "fp8":  # ModelOpt requantised part of a native FP8 model, and what it ignored is still FP8
            return Scheme(_native_fp8_format(inline), listed, Rules({}), covers_head=False)
        return Scheme(None, listed, excluded)
    if formats:
        return Scheme(_supported(formats.pop()), Rules({}), excluded)
    if field(inline, "config_groups", dict, {}):
        targets = group_formats(inline)
        return Scheme(targets.pop("Linear", None), Rules(targets), excluded)
    if method in ("fp8", "mxfp4"):
        format = _native_fp8_format(inline) if method == "fp8" else method
        return Scheme(_supported(format), Rules({}), excluded, covers_head=False)
    if method == "awq":
        return Scheme(_supported(integers.awq_format(inline)), Rules({}), excluded, False, integers.AWQ)
    if method == "gptq":
        return _gptq_scheme(inline)
    if method not in ("", "modelopt", "compressed-tensors"):
        raise UnsupportedError(
            f"quant_method {method} is not supported; ModelOpt, compressed-tensors, awq, gptq, fp8 and mxfp4 are"
        )
    return None


def _gptq_scheme(settings: dict[str, Any]) -> Scheme:
    overrides, default = integers.gptq_overrides(settings), _supported(integers.gptq_format(settings))
    listed = Rules({pattern: format for pattern, format in overrides.items() if format})
    excluded = Rules({pattern: True for pattern, format in overrides.items() if not format})
    return Scheme(default, listed, excluded, field(settings, "lm_head", bool, False), integers.gptq_dialect(settings))


def group_formats(config: dict[str, Any]) -> dict[str, str]:
    """The format of each target of compressed-tensors' groups."""
    groups, targets = field(config, "config_groups", dict, {}), dict[str, str]()
    for group in (field(groups, name, dict, {}) for name in groups):
        if weights := field(group, "weights", dict, None):
            targets |= dict.fromkeys(strings(group, "targets"), _group_format(weights))
    return targets


def _supported(format: str) -> str:
    if format not in FORMATS:
        known = f"; the supported algorithms are {', '.join(_ALGORITHMS)}" * format.startswith("quant_algo")
        raise UnsupportedError(f"{format} is not supported{known}")
    return format


def _modelopt_format(entry: dict[str, Any]) -> str:
    algorithm = field(entry, "quant_algo", str, "").upper()
    if (format := _ALGORITHMS.get(algorithm)) is None:
        return f"quant_algo {algorithm or 'null'}"
    expected = FORMATS[format].block[1]
    if expected and (group := field(entry, "group_size", int, expected)) != expected:
        return f"quant_algo {algorithm} with group_size {group}"
    return format


def _block_format(block: object) -> str | None:
    """compressed-tensors once wrote "128x128"."""
    formats = (each for each in FORMATS.values() if each.has_block_scales)
    return next((each.name for each in formats if block in (list(each.block), "{}x{}".format(*each.block))), None)


def _native_fp8_format(config: dict[str, Any]) -> str:
    if (encoding := field(config, "fmt", str, "e4m3").lower()) not in ("e4m3", "float8_e4m3fn"):
        return f"FP8 with fmt {encoding}"
    if (block := config.get("weight_block_size")) is None:
        return "fp8"
    return _block_format(block) or f"FP8 with weight_block_size {block}"


def _group_format(weights: dict[str, Any]) -> str:
    kind, bits = field(weights, "type", str, "int").lower(), field(weights, "num_bits", int, 8)
    group, block = field(weights, "group_size", int, 0), weights.get("block_structure")
    if kind == "int":
        return integers.compressed_format(weights)
    format = _FLOAT_GROUPS.get((bits, max(group, 0))) if block is None else bits == 8 and _block_format(block)
    if kind == "float" and format:
        return format
    return f"{kind}{bits} weights with scales per {block or group or 'tensor or row'}"
