"""Tries each gated kernel that this machine could use, and stores the verdicts."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from statistics import geometric_mean

from ... import __version__
from ...errors import KernelError
from ...jit import compiler, driver, settings
from ...jit.gate import Gate
from ...ops.attention import plan as attention
from ...ops.gemm import fp8, tma
from ...ops.mm_fp4 import plan as mm_fp4
from .report import DONE, Result, Trial

GATES = mm_fp4.GATE, attention.GATE, fp8.GATE, tma.GATE
CHILD = sys.executable, "-m", f"{__package__}.child"
DEFAULT_SECONDS = 300.0
MAX_SECONDS = 86_400
_SECONDS_TO_DIE = 10
_NOISE = 1.01  # of a ratio of timings


def gated(device: int) -> list[Gate]:
    return [gate for gate in GATES if gate.applies(driver.device_target(device))]


def validate(seconds: float = DEFAULT_SECONDS) -> Iterator[Trial]:
    """One trial for each gated kernel and model of GPU, each within `seconds`."""
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"the time limit must be above 0 and at most {MAX_SECONDS} seconds, not {seconds}")
    if not (count := driver.gpu_count()):
        raise KernelError("the driver sees no GPU to validate on")
    models = {(driver.device_name(index), driver.device_target(index)): index for index in reversed(range(count))}
    for (name, target), device in models.items():
        for gate in gated(device):
            _record(gate, device, False)  # stands if this process, or the machine, does not survive the trial
            fault, results = _try(gate.name, device, seconds)
            slower = "" if fault else _why_slower(results)
            _record(gate, device, not (fault or slower))
            yield Trial(gate.name, name, target.arch, target.sms, fault, results, slower)


def _why_slower(results: list[Result]) -> str:
    ratios: dict[str, list[float]] = {}
    for result in results:
        if result.native_us and result.portable_us:
            ratios.setdefault(result.kernel, []).append(result.native_us / result.portable_us)
    ratio, kernel = max(((geometric_mean(each), kernel) for kernel, each in ratios.items()), default=(0, ""))
    return f"{kernel or 'it'} takes {ratio:.2f} times as long as the portable path" if ratio > _NOISE else ""


def versions() -> dict[str, str]:
    return {
        "nvrtc_kernels": __version__,
        "driver's CUDA": "{}.{}".format(*driver.cuda_version()),
        "NVRTC": compiler.nvrtc_version(),
        "torch": metadata.version("torch"),
    }


def _record(gate: Gate, device: int, passed: bool) -> None:
    try:
        gate.record(device, passed)
    except OSError as error:
        raise KernelError(
            f"cannot store a verdict in {settings.cache_dir()} ({error.strerror}); "
            "set NVRTC_KERNELS_CACHE_DIR to a writable folder"
        ) from error


def _try(op: str, device: int, seconds: float) -> tuple[str, list[Result]]:
    """Why the trial failed, or nothing; and the comparisons that ended."""
    variables = {"JIT": "1", "RECORD": "", "TUNED": "0", "UNVALIDATED": op}
    env = os.environ | {f"NVRTC_KERNELS_{name}": value for name, value in variables.items()}
    # A process stuck in the driver may outlive its kill, and would keep a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        child = subprocess.Popen([*CHILD, op, str(device)], stdin=subprocess.DEVNULL, stdout=out, stderr=log, env=env)
        try:
            status: int | None = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_DIE)
        out.seek(0), log.seek(0)
        lines, complaints = (file.read().decode(errors="replace").splitlines() for file in (out, log))

    results, where = [], ""
    for line in lines:
        with contextlib.suppress(ValueError, TypeError):  # other libraries print too
            values = json.loads(line)
            if "starting" in values:
                where = f" in or after '{values['starting']}'"
            else:
                results.append(Result(**values))
    if status is None:
        return f"was stopped after {seconds:g} seconds{where}", results
    if status or DONE not in lines or not results:
        cause = next((line for line in reversed(complaints) if "Error" in line), "".join(complaints[-1:]))
        return f"ended early with status {status}{where}: {cause}".rstrip(": "), results
    failed = sum(bool(result.fault) for result in results)
    return f"failed {failed} of {len(results)} comparisons" if failed else "", results
