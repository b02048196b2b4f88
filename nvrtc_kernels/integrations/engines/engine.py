"""An engine as the shared code sees it: its settings, its log, and checked ways into its code."""

import functools
import inspect
import logging
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from ...errors import UnsupportedError
from .switches import ENABLE


@dataclass(frozen=True)
class Engine:
    name: str
    tried: tuple[str, ...]  # versions
    is_deterministic: Callable[[], bool]
    strict_switch: Callable[[], str | None] = lambda: None  # what forbids 16-bit activations for W4A4 and W8A8
    _said: set[str] = field(default_factory=set, compare=False)

    def say(self, line: str, ignoring: str = r"\.\d+\.") -> None:
        """Once for all of a model's repeated layers."""
        if (pattern := re.sub(ignoring, "", line)) not in self._said:
            self._said.add(pattern)
            logging.getLogger(f"{self.name.lower()}.nvrtc_kernels").info("nvrtc_kernels: %s", line)

    def keeps(self, what: str, reason: object) -> None:
        self.say(f"{what} stays with {self.name}: {reason}", ignoring=r"\b\d+\b")  # a reason may hold a batch's size

    @contextmanager
    def plugging_in(self) -> Iterator[None]:
        """Turns a module, name or parameter that is missing into one clear error."""
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(
                f"nvrtc_kernels cannot plug into {self.name} {self._version()}: {error}. It was tried with "
                f"{self.name} {' and '.join(self.tried)}; install that, or unset {ENABLE}."
            ) from error

    def _version(self) -> str:
        try:
            return metadata.version(self.name.lower())
        except metadata.PackageNotFoundError:
            return "of an unknown version"


def require(target: str, parameters: str = "") -> Any:
    """What "module:name" names. It must take these parameters in this order, and no others unless they end in ..."""
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise AttributeError(f"{target} is missing ({error})") from error
    if parameters:
        names, wanted = list(inspect.signature(found).parameters), parameters.removesuffix("...").split()
        if wanted != ([name for name in names if name in wanted] if parameters.endswith("...") else names):
            raise AttributeError(f"{target} takes ({', '.join(names)}), not ({', '.join(parameters.split())})")
    return found


def wrap(target: str, parameters: str, hook: Callable[..., Any]) -> None:
    """Calls of the function or method become hook(original, ...). Wrapping it again replaces the hook."""
    original = require(target, parameters)
    original = getattr(original, "_nvrtc_kernels_original", original)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    wrapper._nvrtc_kernels_original = original  # type: ignore[attr-defined]
    owner, name = re.split(r"[.:](?=\w+$)", target)
    setattr(pkgutil.resolve_name(owner), name, wrapper)
