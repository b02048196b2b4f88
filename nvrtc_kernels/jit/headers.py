"""The headers that a user's kernel can include. NVRTC reads them itself, so their digests go into the source."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from .files import read_regular

MAX_BYTES = 2**24
_STANDARD = str(Path(__file__).with_name("include"))  # NVRTC has no standard library
_QUOTED = re.compile(r'(?="([^"\n]{1,4096})"|<([^<>\n]{1,4096})>)')
_INCLUDED = re.compile(r'#\s*include\s*["<]([^">\n]+)')


@cache
def _installed() -> list[str]:
    return [_STANDARD, *filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]


def search_path(own: Sequence[str]) -> list[str]:
    return [*own, *_installed()]


def digests(source: str, own: Sequence[str]) -> Iterator[str]:
    """A macro can hold a header's name, so in a user's text every quoted name of a file counts."""
    if "include" not in source:
        return
    pending, tried, seen = [(source, "", _QUOTED)], set(), set()
    while pending:
        text, beside, pattern = pending.pop()
        folders = [beside, *[""] * (pattern is _QUOTED), *search_path(own)]
        for path in (os.path.join(folder, "".join(name)) for name in pattern.findall(text) for folder in folders):
            if path not in tried and os.path.isfile(path) and (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                header = read_regular(Path(path), MAX_BYTES)
                is_installed = path.startswith(tuple(_installed()))
                pending.append(
                    (header.decode("latin-1"), os.path.dirname(path), _INCLUDED if is_installed else _QUOTED)
                )
                yield hashlib.sha256(header).hexdigest()
            tried.add(path)
