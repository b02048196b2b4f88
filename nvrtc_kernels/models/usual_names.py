"""How an engine fuses and cuts layers that no known family describes, judging by their names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoints.headers import Found
from .projections import Group, Projection, Span, column, row

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
COLUMNS = {
    *_FUSED["qkv_proj"],
    *_FUSED["gate_up_proj"],
    "gate_up_proj",
    "lm_head",
    "w1",
    "w3",
    "fc1",
    "query_key_value",
    "dense_h_to_4h",
    "q_b_proj",
    "kv_b_proj",
}
ROWS = {"o_proj", "down_proj", "out_proj", "w2", "fc2", "dense", "dense_4h_to_h"}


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
        kv_heads = config.get("num_key_value_heads")
        parts = {leaf: _projection(module, leaf, layer, kv_heads) for leaf, layer in leaves.items()}
        for group in fused_groups(module, parts, experts.get(module, 0)):
            yield group, all(part.name in COLUMNS | ROWS or is_whole(module, part.name) for part in group.parts)


def is_whole(module: str, leaf: str) -> bool:
    """Every rank holds latent attention's first projections, and sparse attention's indexer."""
    return leaf in _FUSED["fused_qkv_a_proj"] or module.endswith(".indexer")


def fused_groups(module: str, parts: dict[str, Projection], experts: int = 0) -> Iterator[Group]:
    parts = dict(parts)
    for fused, members in _FUSED.items():
        if all(member in parts for member in members) and len({parts[member].k for member in members}) == 1:
            yield Group(module, tuple(parts.pop(member) for member in members), fused, experts)
    for part in parts.values():
        yield Group(module, (part,), "", experts)


def _projection(module: str, leaf: str, layer: Found, kv_heads: object) -> Projection:
    if is_whole(module, leaf):
        return Projection(leaf, layer.n, layer.k)
    if leaf in ("k_proj", "v_proj") and type(kv_heads) is int and kv_heads > 0 and layer.n % kv_heads == 0:
        return column(leaf, layer.k, Span(kv_heads, layer.n // kv_heads, replicable=True))
    return row(leaf, layer.n, Span(layer.k)) if leaf in ROWS else column(leaf, layer.k, Span(layer.n))
