"""Builds, checks and times candidates. It runs in a process of its own, since a kernel may hang or fault."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ...errors import CompileError, KernelError
from ...jit.cache import Slot
from ...jit.launch import Kernel
from ...jit.upkeep import resources
from ...ops.hardware import register_budget
from ...ops.tuning import Space
from ...quant.formats import ceil_div
from ..bench.floor import floor_us
from ..bench.timing import ROTATED_BYTES, queued_us
from ..validation.comparison import largest_error
from .bands import Band, Contender
from .workloads import WORKLOADS, Case

_REPLAYS = 3
_CALLS = 12  # of a graph, at least
_COMPARED_AT_ONCE = 2**24
_MOST_IDLE_BYTES = 512 << 20


class Bench:
    device = "cuda"

    def __init__(self) -> None:
        self._space: Space[Any, Any] | None = None
        self._workload: Any = None
        self._cases: list[tuple[Case, Tensor]] = []  # each with the rule's result
        self._floors: dict[int, float] = {}
        self._pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
        self._builds: dict[str, Future[str]] = {}

    def foresee(self, space: Space[Any, Any], choices: Sequence[Any]) -> None:
        """Starts to compile them on the other cores, in this order."""
        started = [each for choice in choices for each in self._builds_of(space, choice)]
        if space.target.ptx:  # while the driver assembles, it would hold up a timing
            wait(started)

    def build(self, space: Space[Any, Any], choices: Sequence[Any]) -> list[str]:
        """Says for each choice why it must not run, or nothing."""
        builds = [self._builds_of(space, choice) for choice in choices]
        return [next(filter(None, [each.result() for each in own]), "") for own in builds]

    def _builds_of(self, space: Space[Any, Any], choice: Any) -> list[Future[str]]:
        slots = [Slot(program) for program in space.programs(choice)]
        for slot in (slot for slot in slots if slot.name not in self._builds):
            self._builds[slot.name] = self._pool.submit(_fault_of_build, slot)
        return [self._builds[slot.name] for slot in slots]

    def prepare(self, band: Band) -> None:
        """Makes the band's tensors, and checks the rule's results against the reference."""
        self._cases = []
        if band.space != self._space:
            self._workload = None
            torch.manual_seed(0)
            self._space, self._workload = band.space, WORKLOADS[band.space.op](band.space.problem, self.device)
        for call, choice in zip(band.calls, band.rule, strict=True):
            case = self._workload.case(call)
            self._cases.append((case, _checked_result(case, choice).clone()))

    def measure(self, contender: Contender) -> list[float]:
        """Microseconds for each call of the prepared band. Raises if a result is wrong."""
        times = []
        for (case, expected), choice in zip(self._cases, contender, strict=True):
            first = _checked_result(case, choice).clone()
            _require_close(first, expected, 2 * case.tolerance, "differs from the rule's kernel")
            times.append(self._time(case, choice))
            _require_close(_checked_result(case, choice), first, 0, "changes from run to run")
        return times

    def _time(self, case: Case, choice: Any) -> float:
        calls = case.calls(choice)
        us = queued_us([*islice(cycle(calls), case.repeats or len(calls) * ceil_div(_CALLS, len(calls)))], _REPLAYS)
        if torch.cuda.memory_reserved() > torch.cuda.memory_allocated() + _MOST_IDLE_BYTES:
            torch.cuda.empty_cache()  # the graphs' workspaces, which a later capture could not take back
        return us

    def floors(self) -> list[float]:
        """The time to read what each call of the prepared band must. Past the size of L2 it grows linearly."""
        sizes = [(case.read_bytes, min(case.read_bytes, ROTATED_BYTES)) for case, _ in self._cases]
        for timed in {timed for _, timed in sizes} - self._floors.keys():
            self._floors[timed] = floor_us(timed)
        return [self._floors[timed] * size / timed for size, timed in sizes]


def _fault_of_build(slot: Slot) -> str:
    try:
        registers, program = resources(slot.obtain()[0].metadata)["registers"], slot.program
    except CompileError as error:
        return str(error).partition("\n")[0]
    if program.target.ptx:  # the driver assembles it now, on this core, and keeps the result
        Kernel(program, 0)
    moves_registers = program.params.get("registers") or program.params.get("consumer_registers")
    if (
        moves_registers
        and program.name.endswith(("wgmma", "latent"))
        and registers != register_budget(program.threads // 32)
    ):
        return f"starts with {registers} registers, so its setmaxnreg would wait for ever"
    return ""


def _checked_result(case: Case, choice: Any) -> Tensor:
    case.out.fill_(torch.nan)
    case.calls(choice)[0]()
    _require_close(case.out[case.checked], case.exact, case.tolerance, "differs from the reference")
    return case.out


def _require_close(result: Tensor, expected: Tensor, tolerance: float, fault: str) -> None:
    rows = max(1, _COMPARED_AT_ONCE // result[0].numel())
    if (error := max(map(largest_error, result.split(rows), expected.split(rows)))) > tolerance:
        raise KernelError(f"{fault} by {error:.1e}")
