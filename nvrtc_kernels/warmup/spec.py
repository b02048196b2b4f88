"""Specs: serialised requests, as a cache miss prints them and NVRTC_KERNELS_RECORD collects them."""

from typing import Any

from ..checkpoints.json_files import parse_values, read_text
from ..jit.files import user_path
from ..jit.request import SPEC_VERSIONS, Request
from ..jit.table import from_object
from ..jit.target import Target
from ..ops.registry import OPS


def read_spec(spec: str) -> list[Request]:
    """From JSON or from a file of it: one request, several after each other, or a list."""
    inline = spec.lstrip().startswith(("{", "["))
    where = "the spec" if inline else spec
    values = parse_values(spec if inline else read_text(user_path(spec, "the spec")), where)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    requests = []
    for number, item in enumerate(items, 1):
        try:
            requests.append(_request(item))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"request {number} of {where}: {error}") from error
    if not requests:
        raise ValueError(f"{where} holds no request")
    return requests


def _request(item: Any) -> Request:
    if not isinstance(item, dict) or "version" not in item:
        raise ValueError("expected an object with version, op, problem and target")
    if item["version"] not in SPEC_VERSIONS:
        raise ValueError(f"spec format {item['version']!r}; this release reads formats up to {SPEC_VERSIONS[-1]}")
    keys = ["version", "op", "problem", "target", *["table"] * (item["version"] == 2)]
    if set(item) != set(keys):
        raise ValueError(f"expected the keys {', '.join(keys[:-1])} and {keys[-1]}, not {', '.join(item)}")
    if item["op"] not in OPS:
        raise ValueError(f"unknown op {item['op']!r}; known: {', '.join(OPS)}")
    target, table = Target(**item["target"]), from_object(item["table"]) if "table" in item else None
    if table and table.target != target:
        raise ValueError(f"its table is for {table.target}, but its target is {target}")
    return Request(item["op"], OPS[item["op"]].problem(**item["problem"]), target, table)
