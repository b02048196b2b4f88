"""Matching a config's layer names and patterns against a model's layers."""

import fnmatch
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Generic, TypeVar

T = TypeVar("T")
MAX_PATTERNS, MAX_PATTERN_LENGTH = 4096, 1024
# Checkpoints and engines put the same layers under any of these.
_ROOTS = ("model.language_model.", "language_model.model.", "backbone.", "model.")


def canonical(name: str) -> str:
    for root in _ROOTS:
        if name.startswith(root):
            return "model." + name[len(root) :]
    return name.removeprefix("language_model.")


def _compile(key: str) -> re.Pattern[str]:
    try:
        return re.compile(key.removeprefix("re:"))
    except re.error as error:
        raise ValueError(f"the layer pattern {key!r} is no regular expression: {error}") from error


class Rules(Generic[T]):
    """Values by layer. A key is a name, a wildcard pattern, or "re:" and a regular expression.

    A key covers the layers below the module that it names. It matches whole components only, so mlp.gate does not
    cover mlp.gate_proj.
    """

    def __init__(self, rules: Mapping[str, T]) -> None:
        self._used: set[str] = set()
        patterns = {key: value for key, value in rules.items() if key.startswith("re:") or re.search(r"[*?[]", key)}
        if len(patterns) > MAX_PATTERNS or any(len(key) > MAX_PATTERN_LENGTH for key in patterns):
            raise ValueError(f"a config may have {MAX_PATTERNS} layer patterns of {MAX_PATTERN_LENGTH} characters each")
        self._names = {canonical(key).removesuffix("."): (key, rules[key]) for key in rules if key not in patterns}
        self._patterns: list[tuple[re.Pattern[str], T]] = []
        for (is_regex, value), keys in groupby(patterns, lambda key: (key.startswith("re:"), patterns[key])):
            if is_regex:
                self._patterns += [(_compile(key), value) for key in keys]
            else:  # as one expression: hundreds of wildcards meet tens of thousands of experts
                globs = (
                    fnmatch.translate(key + end) for key in keys for end in (("",) if key.endswith("*") else ("", ".*"))
                )
                self._patterns.append((re.compile("|".join(globs)), value))

    def get(self, name: str) -> T | None:
        """For a canonical name. The most exact name wins, then the first pattern."""
        if self._names:
            parts = name.split(".")
            for key in (".".join(parts[start:end]) for end in range(len(parts), 0, -1) for start in range(end)):
                if key in self._names:
                    self._used.add(key)
                    return self._names[key][1]
        if not self._patterns:
            return None
        below_root = name.removeprefix("model.")
        spellings = [root + below_root for root in _ROOTS] if below_root != name else [name, f"language_model.{name}"]
        return next((value for pattern, value in self._patterns if any(map(pattern.match, spellings))), None)

    def unused(self) -> list[str]:
        """The names that no layer has matched."""
        return [key for name, (key, _) in self._names.items() if name not in self._used]
