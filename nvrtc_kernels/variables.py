"""Reading environment variables. An engine imports this at every start, so it imports nothing heavy."""

import os
from collections.abc import Sequence

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def flag(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in _FLAGS:
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return _FLAGS.get(value, default)


def choices(name: str, known: Sequence[str]) -> set[str]:
    """Some of `known`, separated by commas."""
    chosen = {part.strip() for part in os.environ.get(name, "").lower().split(",")} - {""}
    if unknown := sorted(chosen - set(known)):
        raise ValueError(f"{name} must list some of {','.join(known)}, not {unknown[0]!r}")
    return chosen
