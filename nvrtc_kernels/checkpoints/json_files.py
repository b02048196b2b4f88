"""Reading users' JSON."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..jit.files import read_regular

MAX_BYTES = 64 << 20
_SPACE = re.compile(r"\s*")


def read_text(path: Path) -> str:
    """In any encoding that JSON allows, with or without a byte order mark."""
    try:
        data = read_regular(path, MAX_BYTES)
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def parse_values(text: str, where: object) -> Iterator[Any]:
    """The JSON values that follow each other in `text`. Bare Infinity and NaN are accepted: real configs have them."""
    decoder, at = json.JSONDecoder(), 0
    try:
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            yield value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from error


def read_object(path: Path) -> dict[str, Any]:
    values = list(islice(parse_values(read_text(path), path), 2))
    if len(values) != 1 or not isinstance(values[0], dict):
        raise ValueError(f"{path} must hold one JSON object")
    return values[0]


def field(config: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    """A field that may be absent or null."""
    if (value := config.get(name)) is None:
        return default
    if not isinstance(value, kind):
        raise ValueError(f"the config's {name} must be of type {kind.__name__}, not {str(value)[:80]!r}")
    return value


def strings(config: dict[str, Any], name: str) -> list[str]:
    values: list[str] = field(config, name, list, [])
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"the config's {name} must be a list of strings")
    return values
