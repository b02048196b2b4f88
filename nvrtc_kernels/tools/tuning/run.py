"""Tunes layers one after another on this machine's first GPU, and stores each as it is finished."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import KernelError, UnsupportedError
from ...jit import driver, files, settings, tables
from ...jit.request import Request
from ...jit.table import Table, Timing
from ...jit.target import Target
from ...ops.gemm import fp8, tma
from ...ops.registry import OPS
from ...ops.tuning import Space, look_up
from ...warmup.prewarm import Job
from .bands import bands_of
from .meter import Budget, OutOfTime, WorkerMeter
from .search import search
from .worker import Worker, WorkerError

BENCH = f"{__package__}.bench:Bench"
AnySpace = Space[Any, Any]


@dataclass
class LayerReport:
    layer: str
    state: str = "left"  # for another run; or "tuned", "kept" from an earlier run, or "failed"
    fault: str = ""
    choices: dict[str, str] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # why, by candidate


@dataclass
class Report:
    gpu: str
    table: str
    layers: list[LayerReport]
    notes: list[str]


def this_gpu() -> Target:
    try:
        if driver.gpu_count():
            return driver.device_target(0)
    except driver.NoDriverError as error:
        raise UnsupportedError(f"tune needs a GPU, but {error}") from error
    raise UnsupportedError("tune needs a GPU, but the driver sees none")


def spaces_of(requests: Iterable[Request], target: Target) -> list[AnySpace]:
    """Each once: linear layers, then experts, then attention."""
    opened = tma.planned_target(target, lambda: tma.GATE.is_open(0))
    ops = ((OPS[request.op], request.problem) for request in requests)
    spaces = (space for op, problem in ops for space in op.spaces(problem, opened if op.follows_tma_gate else target))
    return sorted(dict.fromkeys(space.stored for space in spaces), key=lambda space: list(OPS).index(space.op))


def tune(
    spaces: list[AnySpace],
    seconds: float,
    top_k: int,
    force: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    budget, gpu, target = Budget(time.monotonic() + seconds), driver.device_name(0), this_gpu()
    found, faults = tables.scan()
    earlier = next((each for each in found if (each.gpu, each.target) == (gpu, target)), Table(gpu, target, []))
    report = Report(gpu, str(_place(earlier.name)), [], [f"{fault}. It is ignored." for fault in faults])
    if not fp8.has_fp8(target, fp8.GATE.is_open(0)) and any(map(_takes_fp8, spaces)):
        report.notes.append("FP8 activations are not tuned until `nvrtc-kernels doctor --validate` has passed")
        spaces = [space for space in spaces if not _takes_fp8(space)]
    if tma.GATE.applies(target) and not tma.GATE.is_open(0):
        report.notes.append("these are the portable kernels; tune again once `nvrtc-kernels doctor --validate` passes")
    report.layers = [LayerReport(space.label) for space in spaces]
    pending = []
    for space, result in zip(spaces, report.layers, strict=True):
        if force:
            _journal(space, gpu).write_bytes(b"")  # so that a run without `force` still finishes this layer
        if not _journal(space, gpu).exists() and (kept := look_up([space], earlier).table):
            result.state, result.choices, result.timings = "kept", kept.layers[0].choices, kept.layers[0].timings
        else:
            pending.append((space, result))
    with started_worker() as worker:
        for done, (space, result) in enumerate(pending):
            progress(done, len(pending))
            try:
                _tune_layer(space, gpu, top_k, worker, budget, result)
            except WorkerError as error:
                result.state, result.fault = "failed", str(error)
            except OutOfTime:
                return report
    if pending:
        progress(len(pending), len(pending))
    return report


def _takes_fp8(space: AnySpace) -> bool:
    return bool(getattr(space.problem, "input_format", None))


def _place(name: str) -> Path:
    root = settings.cache_dir()
    try:
        path = files.make_folders(root, name)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise KernelError(files.why_unwritable(root, error)) from error
    return path


@contextmanager
def started_worker() -> Iterator[Worker]:
    """Its kernels go to a cache of their own, since most candidates lose."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        caches = {"CACHE_DIR": scratch, "CACHE_PATH": os.pathsep.join(map(str, settings.caches()))}
        variables = caches | {"JIT": "1", "RECORD": "", "TUNED": "0"}
        worker = Worker(BENCH, {f"NVRTC_KERNELS_{name}": value for name, value in variables.items()})
        try:
            yield worker
        finally:
            worker.stop()


def _journal(space: AnySpace, gpu: str) -> Path:
    identity = repr((gpu, space, space.sources({})))
    return _place(f"tuned/{hashlib.sha256(identity.encode()).hexdigest()[:32]}.unfinished")


def _tune_layer(space: AnySpace, gpu: str, top_k: int, worker: Worker, budget: Budget, result: LayerReport) -> None:
    journal = _journal(space, gpu)
    meter, bands = WorkerMeter(worker, budget, journal), bands_of(space, top_k)
    result.dropped = meter.dropped
    while True:  # a candidate that fails late may have won an earlier band
        dropped = len(meter.dropped)
        choices, outcomes = search(bands, meter) if bands else ({}, [])
        if len(meter.dropped) == dropped:
            break
    timings = []
    for outcome in outcomes:
        band = outcome.band
        tuned = outcome.times[choices[band.name]] if band.name in choices else outcome.rule
        for call, times in zip(band.calls, zip(outcome.rule, tuned, meter.floors(band), strict=True), strict=True):
            timings.append(Timing(band.name, str(call), call.size, *(round(us, 3) for us in times)))
    layer = space.layer(choices, timings)
    job = Job([Table(gpu, space.target.plain, [layer])])
    job.add_requests([Request(space.op, space.problem, space.target.plain)])
    job.run()
    journal.unlink(missing_ok=True)
    result.state, result.choices, result.timings = "tuned", layer.choices, timings
