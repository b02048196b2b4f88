"""nk.prewarm: builds kernels ahead of serving, with no GPU."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field, fields
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

from ..jit import driver
from ..jit.cache import Slot
from ..jit.request import Request
from ..jit.target import Target, arch_targets, gpu_target, narrow
from ..ops.registry import OPS
from ..quant.formats import dtype_name
from .layers import Layer, Listing, list_layers
from .sources import find_source

if TYPE_CHECKING:
    from ..ops.custom.op import CustomKernel

T = TypeVar("T")
MAX_TP = 1024


@dataclass
class PrewarmReport:
    kernels: int = 0
    compiled: int = 0
    cached: int = 0
    shapes: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)  # quantised layers that got no kernel, and why
    notes: list[str] = field(default_factory=list)


class Job:
    """Collects requests, then builds each distinct kernel once."""

    def __init__(self) -> None:
        self.report = PrewarmReport()
        self._requests: dict[str, Request] = {}

    def add_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._requests[request.to_json()] = request
            shape = {"op": request.op, **{k: v for k, v in asdict(request.problem).items() if k != "template"}}
            if shape not in self.report.shapes:
                self.report.shapes.append(shape)

    def add_listing(
        self,
        listing: Listing,
        targets: Sequence[Target],
        dtypes: Sequence[object],
        ops: Sequence[str],
        batch_invariant: bool,
    ) -> None:
        if unknown := [op for op in ops if op not in OPS]:
            raise ValueError(f"no kernels exist for the op {unknown[0]!r}; known: {', '.join(OPS)}")
        for layer, names in listing.layers.items():
            if ops and layer.op not in ops:
                continue
            self.report.shapes.append(asdict(layer) | {"layers": sorted(names)})
            if layer.op not in OPS:
                self._note(
                    f"This release has no {layer.op} kernels: those layers are listed, but nothing is built for them."
                )
                continue
            for target in targets:
                default = "bf16" if target.capability >= 80 else "fp16"
                for dtype, invariant in product(dtypes or [default], {False, batch_invariant}):
                    request = _request(layer, target, dtype=dtype_name(dtype), batch_invariant=invariant)
                    self._requests[request.to_json()] = request
        for (op, reason), names in listing.skipped.items():
            if ops and op not in ops:
                continue
            if op in OPS:
                self.report.skipped.append({"layers": sorted(names), "reason": reason})
            else:
                self._note(f"{', '.join(sorted(names))}: {reason}")

    def _note(self, note: str) -> None:
        if note not in self.report.notes:
            self.report.notes.append(note)

    def run(
        self,
        *,
        force: bool = False,
        dry_run: bool = False,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> PrewarmReport:
        """Each kernel is stored as it is finished, so a run that was interrupted resumes where it stopped."""
        slots: dict[str, Slot] = {}
        for request in self._requests.values():
            if request.target.arch != "sm_90a":
                self._note(f"{request.target.arch}: the library's kernels {request.target.tested}.")
            for program in OPS[request.op].programs(request.problem, request.target):
                slot = Slot(program)
                slots[slot.name] = slot
        missing = [slot for slot in slots.values() if force or not slot.find()]
        report = self.report
        report.kernels, report.cached = len(slots), len(slots) - len(missing)
        if dry_run or not missing:
            return report
        progress(0, len(missing))
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # NVRTC releases the GIL
        try:
            futures = [pool.submit(slot.obtain, force=force, must_store=True) for slot in missing]
            for done, future in enumerate(as_completed(futures), 1):
                report.compiled += future.result()[1]
                progress(done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)
        report.cached = report.kernels - report.compiled
        return report


def _request(layer: Layer, target: Target, **options: object) -> Request:
    problem, known = OPS[layer.op].problem, asdict(layer) | options
    return Request(layer.op, problem(**{f.name: known[f.name] for f in fields(problem) if f.name in known}), target)


def choose_targets(gpus: Sequence[str], archs: Sequence[str], sms: Sequence[int]) -> list[Target]:
    """With nothing named, this machine's GPUs."""
    if sms and not archs:
        raise ValueError("an SM count needs an architecture (--arch)")
    named = [gpu_target(gpu) for gpu in gpus] + [target for arch in archs for target in arch_targets(arch, sms)]
    return list(dict.fromkeys(map(narrow, named))) or driver.local_targets()


def model_listing(
    model: str | os.PathLike[str], tps: Sequence[int], expert_parallel: bool, format: str | None
) -> Listing:
    if bad := [tp for tp in tps if type(tp) is not int or not 1 <= tp <= MAX_TP]:
        raise ValueError(f"tp must be an integer from 1 to {MAX_TP}, not {bad[0]!r}")
    return list_layers(find_source(model), dict.fromkeys(tps or [1]), expert_parallel, format)


def _many(value: T | Sequence[T] | None) -> list[T]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]  # type: ignore[list-item]


def prewarm(
    model: "str | os.PathLike[str] | CustomKernel",
    gpu: str | Sequence[str] | None = None,
    tp: int | Sequence[int] = 1,
    *,
    arch: str | Sequence[str] | None = None,
    sms: int | Sequence[int] | None = None,
    dtype: object = None,
    format: str | None = None,
    ops: str | Sequence[str] | None = None,
    expert_parallel: bool = False,
    batch_invariant: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> PrewarmReport:
    """What `nvrtc-kernels prewarm --model` does, for a preset, folder, config file, Hub id or CustomKernel.

    Warns about each quantised layer that gets no kernel; the report's `skipped` has them too.
    """
    job, targets = Job(), choose_targets(_many(gpu), _many(arch), _many(sms))
    if isinstance(model, str | os.PathLike):
        listing = model_listing(model, _many(tp), expert_parallel, format)
        job.add_listing(listing, targets, _many(dtype), _many(ops), batch_invariant)
    elif hasattr(model, "_problem"):
        job.add_requests(Request("custom", model._problem, target) for target in targets)
    else:
        raise TypeError(f"model must be a name, a path or a CustomKernel, not {type(model).__name__}")
    for skipped in job.report.skipped:
        warnings.warn(
            f"no kernel for {', '.join(skipped['layers'])}: {skipped['reason']}", RuntimeWarning, stacklevel=2
        )
    return job.run(force=force, dry_run=dry_run)
