"""How close `tune` comes to an exhaustive search, on random linear layers.

Each layer has the three bands of small calls, and a random wider one. The search runs twice: as it is, and with every
estimate of the rule scrambled. The last timings are taken in turns.
"""

import argparse
import fcntl
import json
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean
from time import monotonic
from typing import IO, Any
from unittest.mock import patch

from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear import plan, rule
from nvrtc_kernels.ops.linear.space import ROWS, LinearSpace, band_of
from nvrtc_kernels.ops.linear.tilings import Skinny, Tiled
from nvrtc_kernels.ops.linear.wgmma import Wgmma
from nvrtc_kernels.tools.tuning.bands import Band, Contender, bands_of
from nvrtc_kernels.tools.tuning.meter import Budget, WorkerMeter
from nvrtc_kernels.tools.tuning.run import started_worker, this_gpu
from nvrtc_kernels.tools.tuning.search import search
from nvrtc_kernels.tools.tuning.worker import Worker

FORMATS = ("nvfp4", "int4_g128", "fp8", "fp8_block", "mxfp4")
COLUMNS = ("rule", "tuned", "scrambled")
ARCHS = ("sm_90a", "sm_75", "sm_80", "sm_86")
WIDE_ROWS = [rows for rows in ROWS if 32 < rows <= 2048]
Ratios = list[float]


@contextmanager
def scrambled(seed: int) -> Iterator[None]:
    """Each candidate's estimate is off by a random factor of about e, either way."""

    def wrong(cost: Any) -> Any:
        return lambda tiling, *rest: cost(tiling, *rest) * random.Random(f"{seed}{tiling}").lognormvariate(0, 1)

    with ExitStack() as stack:
        for remembered in (plan.choose_tiling, rule.skinny_kernels, rule.wide_kernels):
            remembered.cache_clear()
            stack.callback(remembered.cache_clear)
        for kind in (Skinny, Tiled, Wgmma):
            stack.enter_context(patch.object(kind, "cost", wrong(kind.cost)))
        yield


def tuned(bands: list[Band], meter: WorkerMeter) -> list[Contender]:
    choices, _ = search(bands, meter)
    return [band.always(choices[band.name]) if band.name in choices else band.rule for band in bands]


def exhaustive(bands: list[Band], meter: WorkerMeter) -> list[Contender]:
    """The small calls share one split of K here too."""
    space = bands[0].space
    trials = [(band, band.always(choice)) for band in bands for choice in space.candidates(band.name)]
    trials += [(band, band.rule) for band in bands]
    times = {trial: geometric_mean(us) for trial, us in zip(trials, meter.screen(trials), strict=True) if us}

    def fastest(band: Band, split: object) -> tuple[float, Contender]:
        is_free = band.name not in space.bands_of_one_split()
        allowed = (each for of, each in times if of == band and (is_free or space.split(each[0]) == split))
        return min(((times[band, each], each) for each in allowed), key=lambda pair: pair[0], default=(math.inf, ()))

    splits = {space.split(choice) for choice in space.candidates(bands[0].name)}
    best = min(splits, key=lambda split: math.prod(fastest(band, split)[0] for band in bands))
    return [fastest(band, best)[1] for band in bands]


def compare(space: LinearSpace, rows: list[int], seed: int, meter: WorkerMeter) -> Iterator[Ratios]:
    """For each band: each column's time over the exhaustive search's, then the tuned time over the rule's at worst."""
    names = {*space.bands_of_one_split(), *(band_of(space.problem, count) for count in rows)}

    def chosen_bands() -> list[Band]:
        return [band for band in bands_of(space, 1) if band.name in names]

    bands = chosen_bands()
    with scrambled(seed):
        misled = tuned(chosen_bands(), meter)
    for band, *picks in zip(bands, tuned(bands, meter), misled, exhaustive(bands, meter), strict=True):
        contenders = list(dict.fromkeys([band.rule, *picks]))
        times = dict(zip(contenders, meter.compare(band, contenders, 5), strict=True))
        *means, best = (geometric_mean(times[each]) for each in (band.rule, *picks))
        worst = max(after / before for after, before in zip(times[picks[0]], times[band.rule], strict=True))
        yield [*(mean / best for mean in means), worst]


class TakingTurns:
    """A worker that shares the GPU. While one of them times, the others compile."""

    def __init__(self, worker: Worker, lock: IO[str]) -> None:
        self.worker, self.lock = worker, lock

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        if method not in ("foresee", "build"):
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        try:
            return self.worker.call(seconds, method, *arguments)
        finally:
            fcntl.flock(self.lock, fcntl.LOCK_UN)


def measure_layers(arch: str, seeds: range, folder: str) -> list[list[Ratios]]:
    os.environ["NVRTC_KERNELS_ARCH"] = arch
    target, ratios = this_gpu(), []
    with started_worker() as worker, Path(folder, "gpu").open("w") as lock:
        for seed in seeds:
            draw, dtype = random.Random(seed), "bf16" if target.has.bf16 else "fp16"
            shape = 128 * draw.randint(8, 200), 128 * draw.randint(8, 128)
            space = LinearSpace(LinearProblem(*shape, FORMATS[seed % len(FORMATS)], dtype), target)
            shared: Any = TakingTurns(worker, lock)
            meter = WorkerMeter(shared, Budget(math.inf), Path(folder, f"{arch}-{seed}"))
            rows = draw.choice(WIDE_ROWS)
            line = {"arch": target.arch, "layer": space.problem.label, "rows": rows, "dropped": meter.dropped}
            try:
                found = list(compare(space, [rows], seed, meter))
            except Exception:  # the pool would keep it until every other layer is done
                print(json.dumps(line | {"fault": traceback.format_exc()}), file=sys.stderr, flush=True)
                raise
            print(json.dumps(line | {"ratios": found}), file=sys.stderr, flush=True)
            ratios.append(found)
    return ratios


def summary(layers: list[list[Ratios]]) -> dict[str, float]:
    ratios = [band for layer in layers for band in layer]
    *columns, worst = zip(*ratios, strict=True)
    means = {name: geometric_mean(column) for name, column in zip(COLUMNS, columns, strict=True)}
    return means | {
        "layers": len(layers),
        "best gain": max(rule / tuned for rule, tuned, *_ in ratios),
        "worst loss": max(worst),
    }


def measure(layers: int = 20, archs: Sequence[str] = ARCHS, jobs: int = 4) -> dict[str, dict[str, float]]:
    """By architecture. Each layer's own ratios go to stderr."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(jobs, spawn) as pool:
        shares = [range(first, layers, jobs) for first in range(min(jobs, layers))]
        runs = {arch: [pool.submit(measure_layers, arch, seeds, folder) for seeds in shares] for arch in archs}
        return {arch: summary([each for run in own for each in run.result()]) for arch, own in runs.items()}


def whole_model() -> dict[str, float]:
    """`tune --model llama-3.1-8b`, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        command, start = [sys.executable, "-m", "cache_tool", "tune", "--model", "llama-3.1-8b", "--json"], monotonic()
        report = json.loads(subprocess.check_output(command, env=os.environ | {"NVRTC_KERNELS_CACHE_DIR": cache}))
        return {"seconds": monotonic() - start} | gains(report)


def gains(report: dict[str, Any]) -> dict[str, float]:
    found = [each["rule_us"] / each["tuned_us"] for layer in report["layers"] for each in layer["timings"]]
    return {"layers": len(report["layers"]), "mean gain": geometric_mean(found), "best gain": max(found)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--archs", nargs="+", default=ARCHS, help="This GPU's own, or older ones to run as PTX.")
    parser.add_argument("--jobs", type=int, default=4, help="Layers that are searched at once.")
    print(json.dumps(measure(**vars(parser.parse_args()))))
