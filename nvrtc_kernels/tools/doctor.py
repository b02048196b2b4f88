"""The state of everything that kernels depend on, with the fix for each problem."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..errors import KernelError
from ..jit import compiler, driver, settings, tables, upkeep
from ..jit.table import Table
from ..jit.target import SHARED_BYTES, Target, parse_arch
from ..ops.registry import OPS
from .validation.run import gated

_LOW_DISK_BYTES = 100 << 20


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "error"]  # a warning limits what this machine can do; an error is a fault
    detail: str
    fix: str = ""


def diagnose() -> list[Finding]:
    return [*_variables(), _nvrtc(), *_gpus(), _torch(), *_caches()]


def _variables() -> Iterator[Finding]:
    try:
        if not settings.jit_allowed():
            yield Finding("settings", "ok", "NVRTC_KERNELS_JIT=0: a cache miss is an error")
    except ValueError as error:
        yield Finding("settings", "error", str(error), "unset NVRTC_KERNELS_JIT, or set it to 0 or 1")
    try:
        if not settings.tuned():
            yield Finding("settings", "ok", "NVRTC_KERNELS_TUNED=0: tuning tables are not used")
    except ValueError as error:
        yield Finding("settings", "error", str(error), "unset NVRTC_KERNELS_TUNED, or set it to 0 or 1")
    try:
        if names := settings.unvalidated():
            detail = f"kernels that never ran on their hardware are on, unchecked, for {', '.join(sorted(names))}"
            yield Finding("settings", "warning", detail, "unset NVRTC_KERNELS_UNVALIDATED, and run doctor --validate")
    except ValueError as error:
        yield Finding("settings", "error", str(error), "correct or unset NVRTC_KERNELS_UNVALIDATED")
    if forced := settings.forced_arch():
        fix = "unset NVRTC_KERNELS_ARCH unless you are testing"
        try:
            yield Finding("settings", "warning", f"kernels are planned for {parse_arch(forced)}", fix)
        except ValueError as error:
            yield Finding("settings", "error", f"NVRTC_KERNELS_ARCH: {error}", fix)


def _nvrtc() -> Finding:
    try:
        made = compiler.compile_source(
            'extern "C" __global__ void probe() {}', "probe", Target("sm_75", 1, SHARED_BYTES["sm_75"])
        )
    except KernelError as error:
        return Finding("nvrtc", "error", str(error), compiler.INSTALL_FIX)
    return Finding("nvrtc", "ok", f"version {made.nvrtc_version} compiles")


def _gpus() -> Iterator[Finding]:
    try:
        count = driver.gpu_count()
    except KernelError as error:
        fix = "to run kernels, install NVIDIA driver 580 or later, or give the container a GPU; prewarm needs none"
        yield Finding("driver", "warning" if isinstance(error, driver.NoDriverError) else "error", str(error), fix)
        return
    yield Finding("driver", "ok", "supports CUDA {}.{}".format(*driver.cuda_version()))
    if not count:
        yield Finding(
            "gpu", "warning", "the driver sees no GPU", "check CUDA_VISIBLE_DEVICES; prewarm --gpu NAME needs none"
        )
    for index in range(count):
        try:
            target = driver.device_target(index)
        except (KernelError, ValueError) as error:
            yield Finding("gpu", "error", str(error), "use a Turing or later GPU, with NVRTC_KERNELS_ARCH unset")
        else:
            arch = f"running PTX for {target.arch}" if target.ptx else target.arch
            detail = f"{index}: {driver.device_name(index)}, {arch}, {target.sms} SMs; kernels {target.tested}"
            yield Finding("gpu", "ok", detail)
            yield from _gates(index)
            with contextlib.suppress(ValueError):  # other findings name a bad variable
                table = tables.for_gpu(tables.scan()[0], index, target) if settings.tuned() else None
                source = f"{table.name}, and for other layers from the rule" if table else "the rule"
                yield Finding("tuning", "ok", f"{index}: tilings come from {source}")


def _gates(device: int) -> Iterator[Finding]:
    for gate in gated(device):
        subject, fix = f"{device}: this architecture's own {gate.name} kernel", "nvrtc-kernels doctor --validate"
        if gate.has_passed(device):
            yield Finding("gpu", "ok", f"{subject} passed its validation")
        else:
            detail = f"{subject} has not passed a validation, or was slower in it"
            detail += ", and is off unless NVRTC_KERNELS_UNVALIDATED names it"
            yield Finding("gpu", "warning", detail, fix)


def _torch() -> Finding:
    fix = f"to run kernels, install a CUDA {compiler.NVRTC_MAJOR} build of torch 2.11 or later"
    try:
        import torch
    except (ImportError, OSError) as error:
        return Finding("torch", "error", f"cannot be imported: {error}", fix)
    if (cuda := torch.version.cuda) and cuda.startswith(f"{compiler.NVRTC_MAJOR}."):
        return Finding("torch", "ok", f"{torch.__version__}, CUDA {cuda}")
    return Finding("torch", "warning", f"{torch.__version__} is a {f'CUDA {cuda}' if cuda else 'CPU'} build", fix)


def _caches() -> Iterator[Finding]:
    try:
        root, others = settings.cache_dir(), settings.read_only_caches()
    except ValueError as error:
        yield Finding("cache", "error", str(error), "correct or unset that variable")
        return
    move = "set NVRTC_KERNELS_CACHE_DIR to a writable folder with room"
    try:
        existing = next(folder for folder in (root.absolute(), *root.absolute().parents) if folder.exists())
        with tempfile.TemporaryFile(dir=existing):
            free = shutil.disk_usage(existing).free
        if free < _LOW_DISK_BYTES:
            yield Finding(
                "cache", "warning", f"{root} has only {free >> 20} MiB free", f"nvrtc-kernels prune, or {move}"
            )
    except OSError as error:
        yield Finding(
            "cache", "warning", f"{root} is not writable ({error.strerror}), so new kernels are not kept", move
        )
    yield from (_entries(cache, cache == root) for cache in dict.fromkeys([root, *others]))
    found, faults = tables.scan()
    for fault in faults:
        yield Finding("tuning", "warning", f"{fault}. It is ignored.", "remove it, or tune again")
    yield from map(_table, found)


def _table(table: Table) -> Finding:
    sound = 0
    for layer in table.layers:
        with contextlib.suppress(KeyError, TypeError, ValueError, KernelError):
            op = OPS[layer.op]
            held = op.look_up(op.problem(**layer.problem), table).table
            sound += bool(held and layer in held.layers)
    detail = f"{table.name} has {len(table.layers)} layers for {table.gpu}"
    if stale := len(table.layers) - sound:
        return Finding("tuning", "warning", f"{detail}, {stale} of them stale and ignored", "nvrtc-kernels tune")
    return Finding("tuning", "ok", detail)


def _entries(cache: Path, is_writable: bool) -> Finding:
    allow = "let this user read it"
    try:
        entries = upkeep.scan([cache])
    except KernelError as error:
        return Finding("cache", "error", str(error), allow)
    if not is_writable and not cache.is_dir():
        return Finding("cache", "error", f"{cache} is no folder", "correct NVRTC_KERNELS_CACHE_PATH")
    faults = [fault for stored in entries if (fault := stored.fault())]
    if damaged := sum(isinstance(fault, ValueError) for fault in faults):
        fix = "nvrtc-kernels verify --fix, then prewarm again" if is_writable else "build that read-only cache again"
        return Finding("cache", "error", f"{cache} has {damaged} damaged entries of {len(entries)}", fix)
    if faults:
        return Finding("cache", "error", f"{cache} has {len(faults)} unreadable entries of {len(entries)}", allow)
    return Finding("cache", "ok", f"{cache}: {len(entries)} entries, {sum(each.size for each in entries) / 1e6:.1f} MB")
