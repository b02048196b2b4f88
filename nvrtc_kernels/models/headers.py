"""Quantised layers as the headers of safetensors files give them, for what no known family describes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..quant.formats import FORMATS, FP8_BLOCK, ceil_div
from .names import canonical
from .projections import Group, Projection, Span, column, row

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj"), "w13": ("w1", "w3")}
_COLUMNS = {
    *_FUSED["qkv_proj"],
    *_FUSED["gate_up_proj"],
    "gate_up_proj",
    "lm_head",
    "w1",
    "w3",
    "fc1",
    "query_key_value",
    "dense_h_to_4h",
}
_ROWS = {"o_proj", "down_proj", "out_proj", "w2", "fc2", "dense", "dense_4h_to_h"}
_WEIGHT = re.compile(r"(.+)\.(?:weight|weight_packed|qweight)")
_SCALED_BY_BYTES = {(4, "F8_E4M3"): "nvfp4"} | {
    (bits, dtype): f"mxfp{bits}" for bits in (4, 8) for dtype in ("U8", "F8_E8M0")
}
_PLAIN = ("F64", "F32", "F16", "BF16")
Header = dict[str, tuple[str, list[int]]]  # each tensor's dtype and shape


@dataclass(frozen=True)
class Found:
    format: str  # one of FORMATS, or the description of one that no kernel has
    n: int
    k: int

    def agrees(self, format: str, n: int, k: int) -> bool:
        """`n` may be padded to a multiple of 64, as a vocabulary is. One block's scale looks like a tensor's."""
        one_block = format == "fp8_block" and max(n, k) <= FP8_BLOCK
        return self.format == ("fp8" if one_block else format) and k == self.k and n in (self.n, self.n + -self.n % 64)


def read_header(path: Path) -> Header:
    """Reads no tensor."""
    try:
        with safe_open(path, "np") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            return {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    except (SafetensorError, OSError) as error:
        raise ValueError(f"cannot read the header of {path}: {error}") from error


def read_headers(folder: Path) -> dict[str, Found]:
    """By canonical name."""
    tensors = {
        name: entry for path in sorted(folder.glob("*.safetensors")) for name, entry in read_header(path).items()
    }
    return {canonical(name): layer for name, layer in quantised_layers(tensors).items()}


def quantised_layers(tensors: Header) -> dict[str, Found]:
    found = {}
    for name, (dtype, shape) in tensors.items():
        if dtype in _PLAIN or len(shape) < 2:
            continue
        if match := _WEIGHT.fullmatch(name):
            scale = tensors.get(f"{match[1]}.weight_scale") or tensors.get(f"{match[1]}.weight_scale_inv")
            found[match[1]] = _identify(dtype, shape, scale)
        elif len(shape) > 2 and ".experts." in name and "scale" not in name:
            found[name] = _identify(dtype, shape, None)
    return found


def _identify(dtype: str, shape: list[int], scale: tuple[str, list[int]] | None) -> Found:
    bits = {"U8": 4, "F8_E4M3": 8}.get(dtype)
    if bits and scale and len(shape) == 2:
        n, k, sizes = shape[0], shape[1] * 8 // bits, [size for size in scale[1] if size != 1]
        if scale[0] in _PLAIN and bits == 8:
            blocks = [ceil_div(size, FP8_BLOCK) for size in (n, k) if size > FP8_BLOCK]
            if sizes in ([], [n], blocks):
                return Found("fp8" if sizes in ([], [n]) else "fp8_block", n, k)
        name = _SCALED_BY_BYTES.get((bits, scale[0]))
        if name and scale[1] == [n, k // FORMATS[name].group]:
            return Found(name, n, k)
    return Found(
        f"a {dtype} weight of shape {shape} with {f'{scale[0]} scales of shape {scale[1]}' if scale else 'no scales'}",
        1,
        1,
    )


def header_groups(found: Mapping[str, Found], config: dict[str, Any]) -> Iterator[tuple[Group, bool]]:
    """Groups by the usual names, and whether those names tell how tensor parallelism cuts the group."""
    modules: dict[str, dict[str, Found]] = {}
    experts: dict[str, int] = {}
    for name, layer in found.items():
        module, _, leaf = name.rpartition(".")
        if match := re.fullmatch(r"(.+\.experts)\.(\d{1,4})", module):
            module = match[1]
            experts[module] = max(experts.get(module, 0), int(match[2]) + 1)
        modules.setdefault(module, {})[leaf] = layer
    for module, leaves in modules.items():
        parts = {leaf: _projection(leaf, layer, config.get("num_key_value_heads")) for leaf, layer in leaves.items()}
        for fused, members in _FUSED.items():
            if all(member in parts for member in members) and len({parts[member].k for member in members}) == 1:
                yield Group(module, tuple(parts.pop(member) for member in members), fused, experts.get(module, 0)), True
        for leaf, part in parts.items():
            yield Group(module, (part,), "", experts.get(module, 0)), leaf in _COLUMNS | _ROWS


def _projection(leaf: str, layer: Found, kv_heads: object) -> Projection:
    if leaf in ("k_proj", "v_proj") and type(kv_heads) is int and kv_heads > 0 and layer.n % kv_heads == 0:
        return column(leaf, layer.k, Span(kv_heads, layer.n // kv_heads, replicable=True))
    return row(leaf, layer.n, Span(layer.k)) if leaf in _ROWS else column(leaf, layer.k, Span(layer.n))
