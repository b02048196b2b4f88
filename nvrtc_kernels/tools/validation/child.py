"""Runs one op's comparisons, and prints a line of JSON for each. It has its own process, since a kernel may hang."""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from statistics import median

import torch

from ..bench.timing import graph_us
from .comparison import Comparison, largest_error
from .report import DONE, Result

_REPEATS = 4  # a race seldom shows in one run
_TURNS = 3


def judge(comparison: Comparison) -> Result:
    first = comparison.native().clone()
    error = largest_error(first, comparison.portable())
    fault = "" if error <= comparison.tolerance else "differs from the portable kernel"
    if not fault and not all(largest_error(comparison.native(), first) == 0 for _ in range(_REPEATS)):
        fault = "changes from run to run"
    calls = (comparison.native, comparison.portable) if comparison.timed and not fault else ()
    turns = [[graph_us([call]) for call in calls] for _ in range(_TURNS)]
    native_us, portable_us = map(median, zip(*turns, strict=True)) if calls else (None, None)
    return Result(comparison.case, fault, error, comparison.tolerance, native_us, portable_us, comparison.kernel)


def main(op: str, device: int) -> None:
    torch.cuda.set_device(device)
    torch.manual_seed(0)
    for comparison in import_module(f".{op}", __package__).compare(device):
        print(json.dumps({"starting": comparison.case}), flush=True)
        print(json.dumps(asdict(judge(comparison))), flush=True)
    torch.cuda.synchronize()
    print(DONE, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
