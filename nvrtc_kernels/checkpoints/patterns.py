"""Users' wildcards and regular expressions, matched in bounded time."""

import fnmatch
import re
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from math import prod
from typing import Generic, TypeVar

import regex

T = TypeVar("T")
MAX_PATTERNS, MAX_PATTERN_LENGTH = 4096, 1024
MAX_REPEATS = 1000  # the product of a regular expression's least counts, such as {3}, which compiling unrolls
# A list of patterns gets the first once, and the second for each name.
MAX_SECONDS, SECONDS_PER_NAME = 2.0, 5e-4
_WILDCARDS_AT_ONCE = 256
_ZEROS = str.maketrans("123456789", "0" * 9)
Matcher = Callable[[str], object]


def is_pattern(key: str) -> bool:
    return key.startswith("re:") or bool(re.search(r"[*?[]", key))


def _expression(key: str) -> Matcher:
    """The module re cannot stop a match that backtracks for ever."""
    if prod(max(int(count), 1) for count in re.findall(r"\{\s*(\d+)", key)) > MAX_REPEATS:
        raise ValueError(f"the layer pattern {key[:80]!r} has more than {MAX_REPEATS} counted repeats")
    try:
        return partial(regex.compile(key.removeprefix("re:")).match, timeout=MAX_SECONDS)
    except (regex.error, RecursionError, OverflowError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"the layer pattern {key[:80]!r} is no regular expression: {cause}") from error


def _wildcards(keys: Iterable[str]) -> Matcher:
    """As one expression, since hundreds of them meet tens of thousands of experts. fnmatch's never backtrack far."""
    globs = (fnmatch.translate(key + end) for key in keys for end in (("",) if key.endswith("*") else ("", ".*")))
    return re.compile("|".join(globs)).match


def _treats_digits_alike(key: str) -> bool:
    """It names no digit, and refers back to nothing that it matched."""
    return not re.search(r"\d|\\[Ng]|\(\?P=", key.replace("[0-9]", ""))


class Patterns(Generic[T]):
    def __init__(self, values: Mapping[str, T], spellings: Callable[[str], list[str]]) -> None:
        if len(values) > MAX_PATTERNS or any(len(key) > MAX_PATTERN_LENGTH for key in values):
            raise ValueError(f"a config may have {MAX_PATTERNS} layer patterns of {MAX_PATTERN_LENGTH} characters each")
        self._spellings, self._seconds_left, start = spellings, MAX_SECONDS, time.perf_counter()
        # A key, its matcher and its value. If all digits are alike to it, also what it has said of names with zeros.
        self._matchers: list[tuple[str, Matcher, T, dict[str, bool] | None]] = []
        for (is_regex, value), group in groupby(values, lambda key: (key.startswith("re:"), values[key])):
            keys, step = list(group), 1 if is_regex else _WILDCARDS_AT_ONCE
            for some in (keys[first : first + step] for first in range(0, len(keys), step)):
                matcher = _expression(some[0]) if is_regex else _wildcards(some)
                self._matchers.append((some[0], matcher, value, {} if all(map(_treats_digits_alike, some)) else None))
                start = self._spend(start, some[0])

    def first_match(self, name: str) -> T | None:
        with_zeros = name.translate(_ZEROS)
        self._seconds_left = min(self._seconds_left + SECONDS_PER_NAME, MAX_SECONDS)
        for key, matcher, value, known in self._matchers:
            if known is not None and with_zeros not in known:
                known[with_zeros] = self._matches(key, matcher, name)
            if self._matches(key, matcher, name) if known is None else known[with_zeros]:
                return value
        return None

    def _matches(self, key: str, matcher: Matcher, name: str) -> bool:
        start = time.perf_counter()
        try:
            found = any(map(matcher, self._spellings(name)))
        except TimeoutError:
            found, self._seconds_left = False, -1
        self._spend(start, key)
        return found

    def _spend(self, since: float, key: str) -> float:
        # A process may be paused at any moment, so one long step alone proves nothing. A match has its own timeout.
        self._seconds_left -= min((now := time.perf_counter()) - since, MAX_SECONDS / 2)
        if self._seconds_left < 0:
            raise ValueError(
                f"the config's layer patterns take longer than the limit of {MAX_SECONDS:g} s, at {key[:80]!r}; "
                "list the layers by name, or use fewer or simpler patterns"
            )
        return now
