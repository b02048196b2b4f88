"""How close `tune` comes to an exhaustive search, on random linear layers. It has never run on a GPU.

    python benchmarks/tuning_quality.py --layers 20
    NVRTC_KERNELS_ARCH=sm_75 python benchmarks/tuning_quality.py --layers 20

The search runs twice: as it is, and with every estimate of the rule scrambled. The last timings are taken in turns.
"""

import argparse
import math
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear import plan, rule
from nvrtc_kernels.ops.linear.space import LinearSpace, band_of
from nvrtc_kernels.ops.linear.tilings import Skinny, Tiled
from nvrtc_kernels.ops.linear.wgmma import Wgmma
from nvrtc_kernels.tools.tuning.bands import Band, Contender, bands_of
from nvrtc_kernels.tools.tuning.meter import Budget, WorkerMeter
from nvrtc_kernels.tools.tuning.run import started_worker, this_gpu
from nvrtc_kernels.tools.tuning.search import search

FORMATS = ("nvfp4", "int4_g128", "fp8", "fp8_block", "mxfp4")
COLUMNS = ("rule", "tuned", "scrambled")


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


def compare(space: LinearSpace, rows: list[int], seed: int, meter: WorkerMeter) -> Iterator[list[float]]:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--rows", type=int, nargs="*", default=[64, 1024], help="Bands beside the small calls'.")
    options, target, ratios = parser.parse_args(), this_gpu(), []

    def report(label: str, found: list[list[float]]) -> None:
        *columns, worst = zip(*found, strict=True)
        means = (f"{name} {geometric_mean(column):.3f}" for name, column in zip(COLUMNS, columns, strict=True))
        print(f"{label:32}", *means, f"tuned over rule at worst {max(worst):.3f}", sep="  ", flush=True)

    with started_worker() as worker, tempfile.TemporaryDirectory() as folder:
        for seed in range(options.layers):
            draw, dtype = random.Random(seed), "bf16" if target.has.bf16 else "fp16"
            shape = 128 * draw.randint(8, 200), 128 * draw.randint(8, 128)
            space = LinearSpace(LinearProblem(*shape, FORMATS[seed % len(FORMATS)], dtype), target)
            meter = WorkerMeter(worker, Budget(math.inf), Path(folder, str(seed)))
            report(space.problem.label, found := list(compare(space, options.rows, seed, meter)))
            ratios += found
    report("all", ratios)


if __name__ == "__main__":
    main()
