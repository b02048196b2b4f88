"""What the verbs share: reading option values and printing."""

import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_WIDEST_TABLE = 2**20


def split_commas(values: Sequence[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,12})\s*[xX*\u00d7]\s*([0-9]{1,12})\s*", text)):
        raise ValueError(f"a shape is NxK, such as 4096x14336, not {text!r}")
    return int(match[1]), int(match[2])


def parse_size(text: str) -> int:
    import humanfriendly

    try:
        return humanfriendly.parse_size(text)
    except humanfriendly.InvalidSize:
        raise ValueError(f"expected a size such as 500MB or 2GiB, not {text!r}") from None


def parse_age(text: str) -> float:
    import humanfriendly

    if text.rstrip().endswith("M"):
        raise ValueError(f"{text!r} could mean minutes or months; write minutes as 5min, and months in days, as 30d")
    try:
        if text.rstrip()[-1:].isalpha():  # a bare number could mean any unit
            return humanfriendly.parse_timespan(text)
    except humanfriendly.InvalidTimespan:
        pass
    raise ValueError(f"expected an age such as 30d or 12h (units: s, min, h, d, w, y), not {text!r}")


def date(seconds: float) -> str:
    return time.strftime("%F %R", time.localtime(seconds))


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or shortens a cell, so keys can be copied and lines can be searched."""
    table, console = Table(*header, box=None, pad_edge=False), Console(width=_WIDEST_TABLE, color_system=None)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    for line in console.render_lines(table, pad=False):
        typer.echo("".join(segment.text for segment in line).rstrip())
