"""How each dialect's settings say that a layer is quantised. Prewarm, the loader and the plugins all ask here."""

from dataclasses import dataclass, replace
from typing import Any

from ..quant.formats import FORMATS
from .json_files import field

MODELOPT, NATIVE, COMPRESSED = "ModelOpt", "native", "compressed-tensors"
AWQ, GPTQ_V1, GPTQ_V2 = TRANSPOSED = "awq", "gptq", "gptq_v2"  # these store a weight as qweight, along K first


@dataclass(frozen=True)
class Algorithm:
    format: str  # one of FORMATS, or else the description of one that no kernel has
    dialect: str = MODELOPT
    activations: str = ""  # what the checkpoint was made for, unless that is 16 bits
    per_row: bool = False  # whether "fp8" has a scale for each row, rather than one for the tensor
    has_input_scale: bool = False  # whether the files hold a calibrated scale for the activations


# Names match exactly: NVFP4_AWQ and W4A8_NVFP4_FP8 are other formats.
MODELOPT_ALGORITHMS = {
    "NVFP4": Algorithm("nvfp4", activations="FP4"),
    "W4A16_NVFP4": Algorithm("nvfp4"),
    "FP8": Algorithm("fp8", activations="FP8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm("fp8", activations="FP8", per_row=True),
    "FP8_PB_WO": Algorithm("fp8_block", activations="FP8"),  # the engines quantise its activations too
    "FP8_BLOCK_SCALES": Algorithm("fp8_block", activations="FP8"),
    "MXFP4": Algorithm("mxfp4", activations="FP4"),
    "W4A16_MXFP4": Algorithm("mxfp4"),
    "MXFP8": Algorithm("mxfp8", activations="MXFP8"),
}
NATIVE_MXFP4 = Algorithm("mxfp4", NATIVE)  # the experts of gpt-oss and of DeepSeek V4
# The formats of compressed-tensors' float weights, by their bits and their group size.
_FLOAT_GROUPS = {(4, 16): "nvfp4", (8, 0): "fp8", (4, 32): "mxfp4", (8, 32): "mxfp8"}


def modelopt(entry: dict[str, Any]) -> Algorithm:
    name = field(entry, "quant_algo", str, "").upper()
    if (algorithm := MODELOPT_ALGORITHMS.get(name)) is None:
        return Algorithm(f"quant_algo {name or 'null'}")
    expected = FORMATS[algorithm.format].block[1]
    if expected and (group := field(entry, "group_size", int, expected)) != expected:
        return Algorithm(f"quant_algo {name} with group_size {group}")
    return algorithm


def native_fp8(settings: dict[str, Any]) -> Algorithm:
    format, is_static = "fp8", field(settings, "activation_scheme", str, "") == "static"
    if (encoding := field(settings, "fmt", str, "e4m3").lower()) not in ("e4m3", "float8_e4m3fn"):
        format = f"FP8 with fmt {encoding}"
    elif (block := settings.get("weight_block_size")) is not None:
        format = _block_format(block) or f"FP8 with weight_block_size {block}"
    return Algorithm(format, NATIVE, "FP8", has_input_scale=is_static)


def awq(settings: dict[str, Any]) -> Algorithm:
    if (version := field(settings, "version", str, "gemm").lower().rpartition(".")[2]) != "gemm":
        return Algorithm(f"AWQ's layout {version}", AWQ)
    if (bits := field(settings, "bits", int, 4)) != 4:
        return Algorithm(f"AWQ with {bits} bits", AWQ)
    return Algorithm(_integer_format(bits, field(settings, "group_size", int, 128), True), AWQ)


def gptq(settings: dict[str, Any]) -> Algorithm:
    dialect = str(field(settings, "checkpoint_format", str, "") or field(settings, "format", str, GPTQ_V1)).lower()
    if dialect not in (GPTQ_V1, GPTQ_V2):
        return Algorithm(f"GPTQ's checkpoint_format {dialect}", GPTQ_V1)
    group, is_symmetric = field(settings, "group_size", int, 128), field(settings, "sym", bool, True)
    if field(settings, "desc_act", bool, False) and group > 0 and not field(settings, "static_groups", bool, False):
        return Algorithm("GPTQ's act-order (desc_act)", dialect)
    return Algorithm(_integer_format(field(settings, "bits", int, 4), group, not is_symmetric), dialect)


def compressed(group: dict[str, Any]) -> Algorithm:
    """Of one of compressed-tensors' groups."""
    weights, inputs = field(group, "weights", dict, {}), field(group, "input_activations", dict, {})
    per_row = field(weights, "strategy", str, "").lower() == "channel"
    algorithm = Algorithm(_compressed_format(weights), COMPRESSED, per_row=per_row)
    if not inputs:
        return algorithm
    kind = "FP" if field(inputs, "type", str, "int").lower() == "float" else "INT"
    activations = "MXFP8" if algorithm.format == "mxfp8" else f"{kind}{field(inputs, 'num_bits', int, 8)}"
    has_scale = algorithm.format == "nvfp4" or not inputs.get("dynamic")
    return replace(algorithm, activations=activations, has_input_scale=has_scale)


def _compressed_format(weights: dict[str, Any]) -> str:
    kind, bits = field(weights, "type", str, "int").lower(), field(weights, "num_bits", int, 8)
    group, block = field(weights, "group_size", int, 0), weights.get("block_structure")
    if kind == "int":
        if weights.get("actorder") is True or str(weights.get("actorder")).lower() in ("group", "dynamic"):
            return "act-order (actorder)"
        if block:
            return f"integers with a scale per block of {block}"
        return _integer_format(bits, group, not field(weights, "symmetric", bool, True))
    format = _FLOAT_GROUPS.get((bits, max(group, 0))) if block is None else bits == 8 and _block_format(block)
    if kind == "float" and format:
        return format
    return f"{kind}{bits} weights with scales per {block or group or 'tensor or row'}"


def _integer_format(bits: int, group: int, has_zero_point: bool) -> str:
    """A group of -1 or 0 is a whole row."""
    name = f"int{bits}_{f'g{group}' if group > 0 else 'row'}{'_zp' * has_zero_point}"
    return name if name in FORMATS else f"int{bits} with a scale per {group if group > 0 else 'row'}"


def _block_format(block: object) -> str | None:
    """compressed-tensors once wrote "128x128"."""
    formats = (each for each in FORMATS.values() if each.has_block_scales)
    return next((each.name for each in formats if block in (list(each.block), "{}x{}".format(*each.block))), None)
