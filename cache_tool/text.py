"""What the verbs share: reading option values and printing."""

import importlib.util
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from nvrtc_kernels.errors import KernelError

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


def parse_duration(text: str) -> float:
    import humanfriendly

    if text.rstrip().endswith("M"):
        raise ValueError(f"{text!r} could mean minutes or months; write minutes as 5min, and months in days, as 30d")
    try:
        if text.rstrip()[-1:].isalpha():  # a bare number could mean any unit
            return humanfriendly.parse_timespan(text)
    except humanfriendly.InvalidTimespan:
        pass
    raise ValueError(f"expected a duration such as 30d or 12h (units: s, min, h, d, w, y), not {text!r}")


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


@contextmanager
def progress_bar(title: str, words: str) -> Iterator[Callable[[int, int], None]]:
    """A bar in a terminal. Anywhere else, as in an image build, a line of `words` for each tenth of the work."""

    def line(done: int, total: int) -> None:
        if 10 * done // total > 10 * (done - 1) // total:
            typer.echo(words.format(done, total), err=True)

    if not (console := Console(stderr=True)).is_terminal:
        yield line
        return
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    # The estimate must span several steps, each of which may take minutes.
    with Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bar:
        task = bar.add_task("", visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def check_plot(path: Path | None) -> None:
    """Before the measurements, which take long."""
    if path and not importlib.util.find_spec("matplotlib"):
        raise KernelError("--plot needs matplotlib: pip install matplotlib")
    if path and not path.parent.is_dir():
        raise ValueError(f"--plot names a file in {path.parent}, which is no folder")
