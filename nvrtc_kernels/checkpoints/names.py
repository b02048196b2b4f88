"""Matching a config's layer names and patterns against a model's layers."""

from collections.abc import Mapping
from typing import Generic, TypeVar

from .patterns import Patterns, is_pattern

T = TypeVar("T")
# Checkpoints and engines put the same layers under any of these.
_ROOTS = ("model.language_model.", "language_model.model.", "backbone.", "model.")


def canonical(name: str) -> str:
    for root in _ROOTS:
        if name.startswith(root):
            return "model." + name[len(root) :]
    return name.removeprefix("language_model.")


def _spellings(name: str) -> list[str]:
    below_root = name.removeprefix("model.")
    return [root + below_root for root in _ROOTS] if below_root != name else [name, f"language_model.{name}"]


class Rules(Generic[T]):
    """Values by layer. A key is a name, a wildcard pattern, or "re:" and a regular expression.

    A key covers the layers below the module that it names. It matches whole components only, so mlp.gate does not
    cover mlp.gate_proj.
    """

    def __init__(self, rules: Mapping[str, T]) -> None:
        self._used: set[str] = set()
        patterns = {key: value for key, value in rules.items() if is_pattern(key)}
        self._patterns = Patterns(patterns, _spellings) if patterns else None
        self._names = {canonical(key).removesuffix("."): (key, rules[key]) for key in rules if key not in patterns}

    def get(self, name: str) -> T | None:
        """For a canonical name. The most exact name wins, then the first pattern."""
        if self._names:
            parts = name.split(".")
            for key in (".".join(parts[start:end]) for end in range(len(parts), 0, -1) for start in range(end)):
                if key in self._names:
                    self._used.add(key)
                    return self._names[key][1]
        return self._patterns.first_match(name) if self._patterns else None

    def unused(self) -> list[str]:
        """The names that no layer has matched."""
        return [key for name, (key, _) in self._names.items() if name not in self._used]
