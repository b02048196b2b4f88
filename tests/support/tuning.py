"""A card that does not exist, for the tests of tuning. It imports no torch, so a worker starts quickly."""

import math
import os
import random
import signal
import time
from dataclasses import asdict

from nvrtc_kernels.errors import KernelError
from nvrtc_kernels.jit import driver
from nvrtc_kernels.jit.table import Table, Timing
from nvrtc_kernels.jit.target import gpu_target


def pretend_gpu(monkeypatch, gpu, name):
    """What the driver would say."""
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(driver, "cuda_version", lambda: (13, 0))
    monkeypatch.setattr(driver, "device_name", lambda index: name)
    monkeypatch.setattr(driver, "device_target", lambda index: gpu_target(gpu))


def table_of(name, *layers):
    """From pairs of a space and its choices."""
    timings = [Timing("a band", "a call", 1, 3.0, 2.0, 1.0)]
    return Table(name, layers[0][0].target, [space.layer(choices, timings) for space, choices in layers])


def unusual(space, band):
    """A candidate that has a kernel which the rule never asks for."""
    usual = space.rule_programs()
    return next(c for c in space.candidates(band) if any(program not in usual for program in space.programs(c)))


def family(space):
    """For a linear layer's small calls: one split of K, which is not the rule's."""
    usual, bands = space.rule_programs()[0].params, space.bands_of_one_split()
    by_split = [{space.split(each): each for each in space.candidates(band)} for band in bands]
    split = next(s for s in by_split[0] if s != (usual["warps"], usual["cluster"]) and all(s in b for b in by_split))
    return {band: options[split] for band, options in zip(bands, by_split, strict=True)}


def bias(choice, seed, spread):
    """A factor that follows each parameter by a random power, as another card's time would."""
    values = {name: value for name, value in asdict(choice).items() if not isinstance(value, dict)}
    nested = (bias(getattr(choice, name), f"{seed}{name}", spread) for name in asdict(choice).keys() - values.keys())
    powers = ((1 + value) ** random.Random(f"{seed}{name}").gauss(0, spread) for name, value in values.items())
    return math.prod(powers) * math.prod(nested)


class SimulatedBench:
    """Stands for tools.tuning.bench.Bench. Its variables name a log, and candidates that hang, die or are wrong."""

    def __init__(self):
        self.passes = int(os.environ.get("PASSES", 0))  # before the wrong candidate shows

    def foresee(self, space, choices):
        pass

    def build(self, space, choices):
        return ["does not compile" * (repr(choice) == os.environ.get("UNBUILT")) for choice in choices]

    def prepare(self, band):
        self.band = band

    def measure(self, contender):
        with open(os.environ["TIMED_LOG"], "a") as log:
            print(self.band.space.label, self.band.name, contender, file=log)
        if repr(contender[0]) == os.environ.get("HANGS"):
            time.sleep(600)
        if repr(contender[0]) == os.environ.get("DIES"):
            os.kill(os.getpid(), signal.SIGKILL)
        if repr(contender[0]) == os.environ.get("WRONG") and os.environ.get("WRONG_IN", "") in self.band.name:
            self.passes -= 1
            if self.passes < 0:
                raise KernelError("differs from the reference")
        return [10 * bias(choice, 3, 0.3) for choice in contender]

    def floors(self):
        return [1.0] * len(self.band.calls)
