"""Finds a layer's fastest choices with few timings.

The estimates only say where to start. From there the search moves to the candidates that are most like the fastest so
far, so it also works on a card for which the estimates are wrong.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import lru_cache
from statistics import geometric_mean
from typing import Any, Protocol

from .bands import Band, Contender

Times = list[float]  # microseconds, for each of a band's calls
LIKELIEST = 4  # by their estimates, which each band starts with
SPREAD = 3  # candidates that it starts with for being unlike those
PROPOSERS = 3  # a band's fastest, whose splits of K are tried in the other bands
FINALISTS, TURNS = 2, 3
LEAST_GAIN = 1.02  # that replaces the rule's choice, in the mean of a band's calls
MOST_LOSS = 1.01  # in any one call


class Meter(Protocol):
    def screen(self, trials: Sequence[tuple[Band, Contender]]) -> list[Times | None]:
        """A quick timing of each; None if it failed. The rule's choice must not."""

    def compare(self, band: Band, contenders: Sequence[Contender], turns: int) -> list[Times | None]:
        """The same, for contenders that take turns."""


class Outcome:
    """One band's contenders, timed in turns with the rule's."""

    def __init__(self, band: Band, choices: Sequence[Any], meter: Meter) -> None:
        contenders = list(dict.fromkeys([band.rule, *map(band.always, choices)]))
        times = dict(zip(contenders, meter.compare(band, contenders, TURNS), strict=True))
        self.band, self.rule = band, times[band.rule] or []
        self.times = {choice: found for choice in choices if (found := times[band.always(choice)])}

    def gain(self, choice: Any) -> float:
        """Its speed over the rule's; 0 if it failed, or lost in some call."""
        if choice not in self.times:
            return 0
        ratios = [rule / us for rule, us in zip(self.rule, self.times[choice], strict=True)]
        return geometric_mean(ratios) if min(ratios) * MOST_LOSS >= 1 else 0


def search(bands: Sequence[Band], meter: Meter) -> tuple[dict[str, Any], list[Outcome]]:
    """The choices that beat the rule, by band; and each band's last timings."""
    explorer, space = _Explorer(bands, meter), bands[0].space
    pools = {band: sorted(space.candidates(band.name), key=lambda c: space.estimate(band.name, c)) for band in bands}
    ranked = explorer.explore(pools)
    shared = [band for band in bands if band.name in space.bands_of_one_split()]
    choices, outcomes = _one_split(shared, pools, ranked, explorer) if shared else ({}, [])
    for band in (band for band in bands if band not in shared):
        outcomes.append(outcome := Outcome(band, ranked[band][:FINALISTS], meter))
        if outcome.gain(best := max(outcome.times, key=outcome.gain, default=None)) >= LEAST_GAIN:
            choices[band.name] = best
    return choices, outcomes


def _one_split(
    bands: list[Band], pools: dict[Band, list[Any]], ranked: dict[Band, list[Any]], explorer: "_Explorer"
) -> tuple[dict[str, Any], list[Outcome]]:
    """Each band's fastest propose a split of K. One wins for all bands, or the rule's stays."""
    split = bands[0].space.split
    usual = split(bands[0].rule[0])
    families = {}
    for each in dict.fromkeys([usual, *(split(choice) for band in bands for choice in ranked[band][:PROPOSERS])]):
        within = explorer.explore({band: [c for c in pools[band] if split(c) == each] for band in bands})
        if all(within.values()):
            families[each] = [within[band][0] for band in bands]
    outcomes = [
        Outcome(band, [band.rule[0], *(family[index] for family in families.values())], explorer.meter)
        for index, band in enumerate(bands)
    ]

    def gain(family: list[Any]) -> float:
        return float(math.prod(map(Outcome.gain, outcomes, family)) ** (1 / len(bands)))

    rule = [band.rule[0] for band in bands]
    pairs = zip(outcomes, families.pop(usual, rule), rule, strict=True)
    best = [choice if outcome.gain(choice) >= LEAST_GAIN else kept for outcome, choice, kept in pairs]
    if families and gain(other := max(families.values(), key=gain)) >= LEAST_GAIN * gain(best):
        best = other
    return {} if best == rule else {band.name: choice for band, choice in zip(bands, best, strict=True)}, outcomes


class _Explorer:
    def __init__(self, bands: Sequence[Band], meter: Meter) -> None:
        self.meter = meter
        self._rule = dict(zip(bands, meter.screen([(band, band.rule) for band in bands]), strict=True))
        # Time over the rule's. A loss in any call counts extra, since it would keep the candidate from winning.
        self._scores: dict[Band, dict[Any, float]] = {band: {} for band in bands}

    def explore(self, pools: dict[Band, list[Any]]) -> dict[Band, list[Any]]:
        """The candidates that were timed, the fastest first. All bands move together, so that many compile at once."""
        while trials := [(band, c) for band, pool in pools.items() for c in self._next(band, pool)]:
            found = self.meter.screen([(band, band.always(choice)) for band, choice in trials])
            for (band, choice), times in zip(trials, found, strict=True):
                ratios = [us / rule for us, rule in zip(times or (), self._rule[band] or (), strict=False)]
                self._scores[band][choice] = geometric_mean(ratios) * max(1, *ratios) if ratios else math.inf
        return {band: self._ranked(band, pool) for band, pool in pools.items()}

    def _ranked(self, band: Band, pool: list[Any]) -> list[Any]:
        scores = self._scores[band]
        return sorted((choice for choice in pool if scores.get(choice, math.inf) < math.inf), key=scores.__getitem__)

    def _next(self, band: Band, pool: list[Any]) -> list[Any]:
        wanted = [*pool[:LIKELIEST], *(choice for choice in band.rule if choice in pool)]
        for _ in range(SPREAD if pool else 0):
            wanted.append(max(pool, key=lambda choice: min(_distance(choice, other) for other in wanted)))
        if ranked := self._ranked(band, pool):
            wanted += _neighbours(ranked[0], pool)
        return [choice for choice in dict.fromkeys(wanted) if choice not in self._scores[band]]


def _neighbours(centre: Any, pool: list[Any]) -> list[Any]:
    """For each parameter, the nearest candidate that has more of it, and the nearest that has less."""
    found: dict[tuple[int, bool], Any] = {}
    for choice in sorted(pool, key=lambda choice: _distance(choice, centre)):
        for axis, (theirs, ours) in enumerate(zip(_position(choice), _position(centre), strict=False)):
            if theirs != ours:
                found.setdefault((axis, theirs > ours), choice)
    return list(found.values())


def _distance(a: Any, b: Any) -> float:
    first, second = _position(a), _position(b)
    return sum(abs(x - y) for x, y in zip(first, second, strict=True)) if len(first) == len(second) else 100


@lru_cache(maxsize=4096)
def _position(choice: Any) -> list[float]:
    def numbers(values: tuple[Any, ...]) -> Iterator[float]:
        for value in values:
            yield from numbers(value) if isinstance(value, tuple) else [math.log2(1 + value)]

    return list(numbers(astuple(choice)))
