"""nk.prewarm: builds kernels ahead of serving, with no GPU."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ..checkpoints.sources import find_source
from ..errors import UnsupportedError
from ..jit import driver, tables
from ..jit.cache import Slot
from ..jit.files import user_path
from ..jit.program import Program
from ..jit.request import Request
from ..jit.table import Table
from ..jit.target import Target, arch_targets, gpu_target, narrow
from ..models.attention import Attention
from ..models.layers import NORM_WIDTHS, Layer, Listing, add_attention, list_layers
from ..ops.mm_fp4.plan import GATE as FP4_GATE
from ..ops.registry import OPS
from ..quant.formats import get_format
from . import answers
from .engine_rule import STAYS
from .problems import Serving, attention_problems, caches_of, fp4_problems, norm_problems, weight_problems
from .step import step_problems
from .tuned import Tunings

if TYPE_CHECKING:
    from ..ops.custom.op import CustomKernel

T = TypeVar("T")
MAX_TP = 1024
_COMPANIONS = {"attention": "merge_state", "mm_fp4": "fp4_quantize"}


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

    def __init__(self, given: Sequence[Table] = ()) -> None:
        self.report = PrewarmReport()
        self._tunings = Tunings(given)
        self._programs: dict[str, tuple[Request, list[Program]]] = {}  # by the request's text
        self._requested: dict[str, dict[str, Any]] = {}  # the report's shapes that requests made, by their text

    @property
    def requests(self) -> list[Request]:
        return [request for request, _ in self._programs.values()]

    def add_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._add(request)
            shape = {"op": request.op, **{k: v for k, v in asdict(request.problem).items() if k != "template"}}
            if (key := repr(shape)) not in self._requested:
                self._requested[key] = shape | {"gpus": []}
                self.report.shapes.append(self._requested[key])
            if request.target.name not in (gpus := self._requested[key]["gpus"]):
                gpus.append(request.target.name)

    def add_listing(self, listing: Listing, targets: Sequence[Target], serving: Serving, ops: Sequence[str]) -> None:
        if unknown := [op for op in ops if op not in OPS]:
            raise ValueError(f"no kernels exist for the op {unknown[0]!r}; known: {', '.join(OPS)}")
        serving = replace(serving, stored_in_fp16=listing.fp16)
        wanted = {*ops, *(_COMPANIONS[op] for op in ops if op in _COMPANIONS)} or set(OPS)
        # Unless they are named, four-bit activations are for the GPUs that have their instruction.
        fp4_targets = [target for target in targets if "fp4_quantize" in wanted and (ops or FP4_GATE.applies(target))]
        skipped = Listing(skipped={key: set(names) for key, names in listing.skipped.items()})

        def report(shape: dict[str, Any], layer: Layer | Attention, names: Iterable[str]) -> None:
            gpus = [target.name for target in (fp4_targets if shape["op"] == "mm_fp4" else targets)]
            self.report.shapes.append(
                shape | {"layers": sorted(names), "tp": listing.tps.get(layer, [1]), "gpus": gpus}
            )

        def add(op: str, names: Iterable[str], problems: Callable[[Target], Iterable[Any]]) -> dict[str, str]:
            """Returns the plugins' answer for each GPU that has no kernel."""
            refused = {}
            for target in fp4_targets if op == "mm_fp4" else targets:
                try:
                    for request in (Request(each, problem, target) for each, problem in problems(target)):
                        if request.op in wanted:
                            self._add(request)
                except (ValueError, UnsupportedError) as error:
                    if op in ("linear", "mm_fp4"):
                        raise
                    skipped.skip(names, str(error), op)
                    refused[target.name] = f"{STAYS}: {error}"
            return refused

        for layer, names in listing.layers.items():
            if layer.op in wanted:
                asked = targets if layer in listing.algorithms else ()  # a bare shape is no checkpoint's
                plugins = {target.name: answers.for_weights(listing, layer, target) for target in asked}
                report(asdict(layer) | {"plugins": plugins}, layer, names)
            if layer.op == "linear" and "linear" in wanted:
                add("linear", names, partial(weight_problems, layer, serving))
        fp4_layers = [layer for layer in listing.layers if (layer.op, layer.format) == ("linear", "nvfp4")]
        for layer in fp4_layers if fp4_targets else ():
            report(asdict(layer) | {"op": "mm_fp4"}, layer, listing.layers[layer])
            add("mm_fp4", listing.layers[layer], partial(fp4_problems, layer, serving))
        if "mm_fp4" in ops and not fp4_layers:
            self._note("mm_fp4 has nothing to build: no linear layer is NVFP4")
        if serving.input_format:
            for name in sorted({layer.format for layer in listing.layers if not get_format(layer.format).takes_fp8}):
                self._note(f"{name} weights take no FP8 activations, so they get only their 16-bit kernels")
        for experts in listing.experts:
            add("moe", ["experts"], partial(weight_problems, experts, serving))
        for key, width in listing.norms.items() if "rms_norm" in ops else ():
            if not add("rms_norm", [key], partial(norm_problems, width, serving)):
                gpus = [target.name for target in targets]
                self.report.shapes.append({"op": "rms_norm", "k": width, "layers": [key], "gpus": gpus})
        for target in targets:  # these have no shapes of their own in the report
            for op, problem in step_problems(listing, serving, target):
                with contextlib.suppress(UnsupportedError):
                    if op in wanted:
                        self._add(Request(op, problem, target))
        for attention, names in listing.attention.items():
            for page_size, fp8 in caches_of(attention, serving, listing.fp8_kv):
                refused = add("attention", names, partial(attention_problems, attention, page_size, fp8, serving))
                found = {each.name: answers.for_attention(listing, attention, page_size, fp8, each) for each in targets}
                plugins = {gpu: refused.get(gpu, answer) for gpu, answer in found.items() if answer}
                if "attention" in wanted:
                    report(_attention_shape(attention, page_size, fp8) | {"plugins": plugins}, attention, names)

        for note in [*listing.unread, *(listing.notes if "moe" in wanted else ())]:
            self._note(note)
        for (op, reason), names in skipped.skipped.items():
            # An engine may run experts and attention on other kernels, so only asking for them makes a gap a failure.
            if op in (ops or ["linear"]) or (op == "linear" and "mm_fp4" in ops):
                self.report.skipped.append({"layers": sorted(names), "reason": reason})
            elif op in wanted:
                self._note(f"no kernel for {', '.join(sorted(names))}: {reason}")

    def _add(self, request: Request) -> None:
        if (key := request.to_json()) not in self._programs:
            # The rule's kernels are built beside the tuned ones, so that a server can do without the table.
            programs = OPS[request.op].all_programs(request.problem, request.target)
            self._programs[key] = request, programs + self._tunings.programs(request)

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
        for note in self._tunings.notes():
            self._note(note)
        for request, programs in self._programs.values():
            if (target := request.target).arch != "sm_90a":
                self._note(f"{target.arch}: the library's kernels {target.tested}.")
            for program in programs:
                slot = Slot(program)
                slots[slot.name] = slot
        missing = [slot for slot in slots.values() if force or not slot.find()]
        report = self.report
        report.kernels, report.cached = len(slots), len(slots) - len(missing)
        if not dry_run:
            report.compiled = _build(missing, force, progress) if missing else 0
            report.cached = report.kernels - report.compiled
            self._tunings.store()
        return report


def _build(slots: list[Slot], force: bool, progress: Callable[[int, int], None]) -> int:
    """Returns how many this process compiled."""
    progress(0, len(slots))
    compiled, pool = 0, ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # NVRTC releases the GIL
    try:
        futures = [pool.submit(slot.obtain, force=force, must_store=True) for slot in slots]
        for done, future in enumerate(as_completed(futures), 1):
            compiled += future.result()[1]
            progress(done, len(slots))
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def _attention_shape(layer: Attention, page_size: int, fp8: bool) -> dict[str, Any]:
    """Has every key of a weight's shape too, so that readers of the report can treat all alike."""
    shared = asdict(Layer("attention", "fp8" if fp8 else "16-bit", layer.heads, layer.head_dim))
    return (
        shared | {name: value for name, value in asdict(layer).items() if name != "cached"} | {"page_size": page_size}
    )


def read_tables(paths: Iterable[str | os.PathLike[str]]) -> list[Table]:
    return [tables.read(user_path(path, "the tuning table")) for path in paths]


def choose_targets(
    gpus: Sequence[str], archs: Sequence[str], sms: Sequence[int], given: Sequence[Table] = ()
) -> list[Target]:
    """A table names its own. With nothing named, this machine's GPUs."""
    if sms and not archs:
        raise ValueError("an SM count needs an architecture (--arch)")
    named = [gpu_target(gpu) for gpu in gpus] + [target for arch in archs for target in arch_targets(arch, sms)]
    return list(dict.fromkeys([*map(narrow, named), *(table.target for table in given)])) or driver.local_targets()


def model_listing(
    model: str | os.PathLike[str], tps: Sequence[int], expert_parallel: bool, format: str | None, ops: Sequence[str]
) -> Listing:
    if bad := [tp for tp in tps if type(tp) is not int or not 1 <= tp <= MAX_TP]:
        raise ValueError(f"tp must be an integer from 1 to {MAX_TP}, not {bad[0]!r}")
    source, sizes = find_source(model), dict.fromkeys(tps or [1])
    needs_no_weights = ops and {*ops} <= {"attention", "merge_state", "rms_norm", "gated_activation", "rotary"}
    listing = Listing() if needs_no_weights else list_layers(source, sizes, expert_parallel, format)
    add_attention(listing, source, sizes)
    listing.fp16 = "float16" in (source.text_config.get("dtype"), source.text_config.get("torch_dtype"))
    listing.norms = {key: width for key in NORM_WIDTHS if (width := source.text_config.get(key))}
    listing.top_k = source.text_config.get("num_experts_per_tok")
    return listing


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
    page_size: int | Sequence[int] | None = None,
    kv_dtype: object = None,
    input_format: str | None = None,
    table: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> PrewarmReport:
    """What `nvrtc-kernels prewarm --model` does, for a preset, folder, config file, Hub id or CustomKernel.

    Warns about each quantised layer that gets no kernel; the report's `skipped` has them too.
    """
    given = read_tables([table] if isinstance(table, str | os.PathLike) else table or ())
    job, targets = Job(given), choose_targets(_many(gpu), _many(arch), _many(sms), given)
    if isinstance(model, str | os.PathLike):
        serving = Serving(_many(dtype), batch_invariant, _many(page_size), _many(kv_dtype), input_format)
        job.add_listing(
            model_listing(model, _many(tp), expert_parallel, format, _many(ops)), targets, serving, _many(ops)
        )
    elif hasattr(model, "_problem"):
        job.add_requests(Request("custom", model._problem, target) for target in targets)
    else:
        raise TypeError(f"model must be a name, a path or a CustomKernel, not {type(model).__name__}")
    for skipped in job.report.skipped:
        warnings.warn(
            f"no kernel for {', '.join(skipped['layers'])}: {skipped['reason']}", RuntimeWarning, stacklevel=2
        )
    return job.run(force=force, dry_run=dry_run)
