"""How an engine fuses and cuts layers that no known family describes, judging by their names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoints.headers import Found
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
