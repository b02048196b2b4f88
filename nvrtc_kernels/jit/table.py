"""The tuning table's format: JSON that says which tilings were fastest on one model of GPU.

A tiling is stored as text, which is only ever compared with the library's own candidates.
"""

import json
import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, get_origin

from .target import Target

VERSION = 1
MAX_BYTES = 16 << 20
NAME = re.compile(r"tuned/[a-z0-9_-]{1,128}\.json")


@dataclass(frozen=True)
class Timing:
    band: str
    call: str
    size: int  # the call's rows or tokens; for attention, its keys
    rule_us: float
    tuned_us: float
    floor_us: float


@dataclass(frozen=True)
class TunedLayer:
    op: str
    problem: dict[str, Any]
    sources: str  # a digest of the kernels that were compared
    choices: dict[str, str]  # by band of calls; the rule decides in the other bands
    timings: list[Timing]

    @property
    def key(self) -> str:
        return json.dumps([self.op, self.problem], sort_keys=True)


@dataclass(frozen=True, eq=False)
class Table:
    gpu: str  # as the driver names the model
    target: Target
    layers: list[TunedLayer]

    @property
    def name(self) -> str:
        """Its place in a cache."""
        model = re.sub("[^a-z0-9]+", "-", self.gpu.lower())[:80]
        return f"tuned/{model}-{self.target.compile_arch}-{self.target.sms}-{self.target.shared_bytes}.json"

    def updated(self, newer: "Table") -> "Table":
        """A spec carries no timings, so a layer that it only repeats keeps those that it has."""
        layers = {layer.key: layer for layer in self.layers}
        for layer in newer.layers:
            if layer.key not in layers or replace(layers[layer.key], timings=[]) != layer:
                layers[layer.key] = layer
        return replace(newer, layers=list(layers.values()))

    def to_object(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def encode(table: Table) -> bytes:
    if len(data := f"{json.dumps(table.to_object(), indent=1)}\n".encode()) > MAX_BYTES:
        raise ValueError(f"{table.name} would pass the limit of {MAX_BYTES >> 20} MiB")
    return data


def decode(data: bytes) -> Table:
    """Raises ValueError, naming the damage."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from error
    return from_object(value)


def from_object(value: Any) -> Table:
    if not isinstance(value, dict) or "version" not in value:
        raise ValueError("not a tuning table")
    if value["version"] != VERSION:
        raise ValueError(f"tuning table format {value['version']!r:.20}; this release reads format {VERSION}")
    table = _fields(Table, value, "the table")
    if not table["gpu"].isprintable() or not 0 < len(table["gpu"]) <= 256:
        raise ValueError(f"{table['gpu']!r:.80} is not the name of a GPU")
    layers = [_layer(layer, f"layer {number}") for number, layer in enumerate(table["layers"], 1)]
    return Table(table["gpu"], Target(**_fields(Target, table["target"], "the target")), layers)


def _layer(value: Any, where: str) -> TunedLayer:
    layer = _fields(TunedLayer, value, where)
    if not all(isinstance(choice, str) for choice in layer["choices"].values()):
        raise ValueError(f"the choices of {where} must be strings")
    if any(isinstance(field, dict | list) for field in layer["problem"].values()):
        raise ValueError(f"the problem of {where} must hold no lists or objects")
    timings = [Timing(**_fields(Timing, timing, f"a timing of {where}")) for timing in layer["timings"]]
    if not all(0 < n < 1e12 for each in timings for n in (each.size, each.rule_us, each.tuned_us, each.floor_us)):
        raise ValueError(f"the timings of {where} must lie between 0 and 1e12")
    return replace(TunedLayer(**layer), timings=timings)


def _fields(kind: type, value: Any, where: str) -> dict[str, Any]:
    """The dataclass's fields, if each has its type's form in JSON."""
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be an object")
    forms: dict[object, Any] = {Target: dict, float: int | float}
    for field in fields(kind):
        if not isinstance(value.get(field.name), forms.get(field.type, get_origin(field.type) or field.type)):
            raise ValueError(f"{where} has no valid {field.name}")
    return {field.name: value[field.name] for field in fields(kind)}
