"""The formats that AWQ's, GPTQ's and compressed-tensors' settings give integer weights.

As in schemes.py, a format is one of FORMATS, or else the description of one that no kernel has.
"""

from typing import Any

from ..quant.formats import FORMATS
from .json_files import field

AWQ, GPTQ_V1, GPTQ_V2 = "awq", "gptq", "gptq_v2"  # the dialects that store a weight transposed, as qweight


def _format(bits: int, group: int, has_zero_point: bool) -> str:
    """A group of -1 or 0 is a whole row."""
    name = f"int{bits}_{f'g{group}' if group > 0 else 'row'}{'_zp' * has_zero_point}"
    return name if name in FORMATS else f"int{bits} with a scale per {group if group > 0 else 'row'}"


def awq_format(settings: dict[str, Any]) -> str:
    if (version := field(settings, "version", str, "gemm").lower().rpartition(".")[2]) != "gemm":
        return f"AWQ's layout {version}"
    if (bits := field(settings, "bits", int, 4)) != 4:
        return f"AWQ with {bits} bits"
    return _format(bits, field(settings, "group_size", int, 128), True)


def gptq_dialect(settings: dict[str, Any]) -> str:
    return str(field(settings, "checkpoint_format", str, "") or field(settings, "format", str, GPTQ_V1)).lower()


def gptq_format(settings: dict[str, Any]) -> str:
    if (dialect := gptq_dialect(settings)) not in (GPTQ_V1, GPTQ_V2):
        return f"GPTQ's checkpoint_format {dialect}"
    group = field(settings, "group_size", int, 128)
    if field(settings, "desc_act", bool, False) and group > 0 and not field(settings, "static_groups", bool, False):
        return "GPTQ's act-order (desc_act)"
    return _format(field(settings, "bits", int, 4), group, not field(settings, "sym", bool, True))


def gptq_overrides(settings: dict[str, Any]) -> dict[str, str | None]:
    """The format for each regular expression of `dynamic`, or None if it leaves layers unquantised."""
    dynamic = field(settings, "dynamic", dict, {})
    return {
        "re:" + key.removeprefix("+:").removeprefix("-:"): (
            None if key.startswith("-:") else gptq_format(settings | field(dynamic, key, dict, {}))
        )
        for key in dynamic
    }


def compressed_format(weights: dict[str, Any]) -> str:
    """Of one of compressed-tensors' groups."""
    if weights.get("actorder") is True or str(weights.get("actorder")).lower() in ("group", "dynamic"):
        return "act-order (actorder)"
    if block := weights.get("block_structure"):
        return f"integers with a scale per block of {block}"
    bits, group = field(weights, "num_bits", int, 8), field(weights, "group_size", int, 0)
    return _format(bits, group, not field(weights, "symmetric", bool, True))
