"""What a tuning table may choose for a layer, and what it has chosen.

A layer's calls fall into bands, such as 33 to 48 rows. In each band, the table picks one candidate or leaves the rule.
"""

import contextlib
import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Generic, TypeVar

from ..jit import tables
from ..jit.cache import Slot
from ..jit.program import Program
from ..jit.table import Table, Timing, TunedLayer
from ..jit.target import Target

Problem = TypeVar("Problem")
Choice = TypeVar("Choice")
RULE = "the rule"


@dataclass(frozen=True)
class Space(ABC, Generic[Problem, Choice]):
    """One layer's candidates on one GPU."""

    problem: Problem
    target: Target
    op: ClassVar[str]

    @classmethod
    @abstractmethod
    def of(cls, problem: Problem, target: Target) -> Sequence["Space[Problem, Choice]"]:
        """Those in which this problem's calls can fall. No two of them have a band of the same name."""

    @property
    def stored(self) -> "Space[Problem, Choice]":
        """The one that is timed, and whose choices this one follows."""
        return self

    @property
    @abstractmethod
    def label(self) -> str:
        """For people to read."""

    @abstractmethod
    def bands(self) -> list[str]: ...

    @abstractmethod
    def candidates(self, band: str) -> Sequence[Choice]:
        """Each can serve every call of the band."""

    def estimate(self, band: str, choice: Choice) -> float:
        """Of its time. Without one, candidates come in their order of preference."""
        return 0

    def bands_of_one_split(self) -> list[str]:
        """Those that promise a row the same bits. A table chooses in all of them, or in none."""
        return []

    def split(self, choice: Choice) -> Hashable:
        """Of K, for a candidate of those bands."""
        return None

    @abstractmethod
    def programs(self, choice: Choice) -> list[Program]: ...

    @abstractmethod
    def rule_programs(self) -> list[Program]: ...

    def sources(self, choices: Mapping[str, Choice]) -> str:
        """A measurement holds while the rule's kernels and the chosen ones stay the same."""
        programs = self.rule_programs() + [each for choice in choices.values() for each in self.programs(choice)]
        return hashlib.sha256("".join(sorted({Slot(program).key for program in programs})).encode()).hexdigest()[:32]

    def layer(self, choices: Mapping[str, Choice], timings: Sequence[Timing] = ()) -> TunedLayer:
        """As a table stores it."""
        texts = {band: repr(choice) for band, choice in choices.items()}
        return TunedLayer(self.op, asdict(self.problem), self.sources(choices), texts, list(timings))  # type: ignore[call-overload]

    def layer_in(self, table: Table) -> TunedLayer | None:
        kind: Any = type(self.problem)
        return _by_problem(table, self.op, kind).get(self.problem)

    def choices_in(self, layer: TunedLayer) -> dict[str, Choice]:
        """Raises ValueError, naming the cause, unless all of them still hold."""
        choices, bands = {}, self.bands()
        for band, text in layer.choices.items():
            found = [each for each in self.candidates(band) if repr(each) == text] if band in bands else []
            if not found:
                raise ValueError(f"{text!r:.200} is no candidate for {band!r:.80}")
            choices[band] = found[0]
        if len({self.split(choices[band]) if band in choices else RULE for band in self.bands_of_one_split()}) > 1:
            raise ValueError("its small calls would not share one split of K")
        if layer.sources != self.sources(choices):
            raise ValueError("its kernels have changed since they were timed")
        return choices


@lru_cache(maxsize=64)
def _by_problem(table: Table, op: str, kind: Any) -> dict[Any, TunedLayer]:
    """No call asks for a problem that its class refuses."""
    found = {}
    for layer in (layer for layer in table.layers if layer.op == op):
        with contextlib.suppress(TypeError, ValueError):
            found[kind(**layer.problem)] = layer
    return found


@dataclass
class Tuned(Generic[Choice]):
    """What one table says about one problem."""

    choices: dict[str, Choice] = field(default_factory=dict)  # by band
    programs: list[Program] = field(default_factory=list)
    table: Table | None = None  # only the layers that hold for this problem
    faults: list[str] = field(default_factory=list)  # why others were ignored

    @property
    def excerpt(self) -> Table | None:
        """For a spec."""
        if self.table is None or not self.choices:
            return None
        return replace(self.table, layers=[replace(layer, timings=[]) for layer in self.table.layers])

    def source(self, band: str) -> str:
        return f"the tuning table of {self.table.gpu}" if self.table and band in self.choices else RULE


def look_up(spaces: Sequence[Space[Any, Choice]], table: Table) -> Tuned[Choice]:
    tuned, layers = Tuned[Choice](), []
    for space in spaces:
        if (layer := space.stored.layer_in(table)) is None:
            continue
        try:
            choices = space.stored.choices_in(layer)
        except ValueError as error:
            tuned.faults.append(f"the tuning table of {table.gpu} is stale for {space.label}: {error}")
            continue
        layers.append(layer)
        tuned.choices |= choices
        tuned.programs += [program for choice in choices.values() for program in space.programs(choice)]
    tuned.table = replace(table, layers=layers) if layers else None
    return tuned


def in_use(kind: type[Space[Problem, Choice]], problem: Problem, target: Target, gpu: int | str) -> Tuned[Choice]:
    """What this process follows: on a device, or on a GPU that is named."""
    table = tables.in_use(gpu, target.plain)
    return _announced(tuple(kind.of(problem, target)), table) if table else Tuned()


@lru_cache(maxsize=1024)
def _announced(spaces: tuple[Space[Any, Any], ...], table: Table) -> Tuned[Any]:
    tuned = look_up(spaces, table)
    for fault in tuned.faults:
        warnings.warn(f"{fault}. The rule decides until `nvrtc-kernels tune` runs again.", RuntimeWarning, stacklevel=2)
    return tuned
