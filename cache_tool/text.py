"""What the verbs share: reading option values and printing."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: (1024 if suffix == "ib" else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for suffix in ("", "b", "ib")
}
_AGE_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def split_commas(values: Sequence[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,12})\s*[xX*\u00d7]\s*([0-9]{1,12})\s*", text)):
        raise ValueError(f"a shape is NxK, such as 4096x14336, not {text!r}")
    return int(match[1]), int(match[2])


def _quantity(text: str, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {example}, not {text!r}")
    return float(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    return int(_quantity(text, _SIZE_UNITS, "a size such as 500MB or 2GiB"))


def parse_age(text: str) -> float:
    return _quantity(text, _AGE_UNITS, "an age such as 30d or 12h (units: s, m, h, d, w)")


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or shortens a cell, so keys can be copied and lines can be searched."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        typer.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
