"""The search's timings: taken by a worker, within a time budget, and noted on disk so that a run can resume."""

import contextlib
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from ...jit import files
from .bands import Band, Contender
from .search import Times
from .worker import Worker, WorkerError

SETUP_SECONDS = 600.0  # to start the worker, compile a batch, or make a layer's weights
CANDIDATE_SECONDS = 60.0
_MAX_JOURNAL_BYTES = 64 << 20


class OutOfTime(Exception):
    pass


@dataclass
class Budget:
    deadline: float
    has_progressed: bool = False

    def check(self) -> None:
        """Every run times something, so that repeated runs finish, however short each is."""
        if self.has_progressed and time.monotonic() > self.deadline:
            raise OutOfTime


class WorkerMeter:
    def __init__(self, worker: Worker, budget: Budget, journal: Path) -> None:
        self.dropped: dict[str, str] = {}  # why, by candidate
        self._worker, self._budget, self._journal = worker, budget, journal
        self._known = _read_journal(journal)  # each contender's times or its fault, by comparison
        self._faults: dict[Any, str] = {}  # of each choice that was built. One that fails in a band is out of all.
        self._prepared: Band | None = None

    def screen(self, trials: Sequence[tuple[Band, Contender]]) -> list[Times | None]:
        new = (each for band, each in trials if _key(band, [each], 1) not in self._known)
        if unbuilt := self._unbuilt(new):
            self._budget.check()
            self._worker.call(SETUP_SECONDS, "foresee", trials[0][0].space, unbuilt)
        return [self.compare(band, [each], 1)[0] for band, each in trials]

    def compare(self, band: Band, contenders: Sequence[Contender], turns: int) -> list[Times | None]:
        if (key := _key(band, contenders, turns)) not in self._known:
            self._budget.check()
            self._known[key] = self._in_turns(band, contenders, turns)
            self._budget.has_progressed = True
            with self._journal.open("a") as file:
                print(f"\n{json.dumps([key, self._known[key]])}", end="", file=file)
        results = self._known[key]
        for contender, result in zip(contenders, results, strict=True):
            if isinstance(result, str):
                self._faults[contender[0]] = self.dropped[repr(contender[0])] = result
        return [
            None if isinstance(result, str) or (each != band.rule and self._faults.get(each[0])) else result
            for each, result in zip(contenders, results, strict=True)
        ]

    def floors(self, band: Band) -> Times:
        self._prepare(band)
        floors: Times = self._worker.call(SETUP_SECONDS, "floors")
        return floors

    def _in_turns(self, band: Band, contenders: Sequence[Contender], turns: int) -> list[Times | str]:
        if unbuilt := self._unbuilt([band.rule, *contenders]):
            self._faults.update(
                zip(unbuilt, self._worker.call(SETUP_SECONDS, "build", band.space, unbuilt), strict=True)
            )
        faults = {each: self._faults[each[0]] for each in contenders if each != band.rule}
        samples: dict[Contender, list[Times]] = {each: [] for each in contenders}
        for contender in (each for each in [*contenders] * turns if not faults.get(each)):
            self._prepare(band)
            try:
                samples[contender].append(self._worker.call(CANDIDATE_SECONDS, "measure", contender))
            except WorkerError as error:
                self._prepared = None
                if contender == band.rule:
                    raise
                faults[contender] = str(error)
        return [faults.get(each) or list(map(median, zip(*samples[each], strict=True))) for each in contenders]

    def _unbuilt(self, contenders: Iterable[Contender]) -> list[Any]:
        return list(dict.fromkeys(choice for each in contenders for choice in each if choice not in self._faults))

    def _prepare(self, band: Band) -> None:
        if band != self._prepared:
            self._worker.call(SETUP_SECONDS, "prepare", band)
            self._prepared = band


def _key(band: Band, contenders: Sequence[Contender], turns: int) -> str:
    return repr((band.name, band.calls, [*contenders], turns))


def _read_journal(path: Path) -> dict[str, list[Times | str]]:
    """A line that was cut short is timed again."""
    known = {}
    for line in files.read_regular(path, _MAX_JOURNAL_BYTES).splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, TypeError):
            key, results = json.loads(line)
            known[key] = results
    return known
