"""A validation's child process on Hopper, with stand-ins. Usage: validating.py EDITS OP DEVICE

EDITS maps text in a kernel to its replacement, as JSON. The timed cases are too large for stand-ins, so the first
small one is timed in their place.
"""

import json
import sys
from dataclasses import replace
from functools import reduce
from importlib import import_module

import pytest

from nvrtc_kernels.tools.validation import child
from tests.support.hopper_harness import blackwell_gpu

ARCHS = {"attention": "sm_100a", "mm_fp4": "sm_120a", "fp8": "sm_120a", "tma": "sm_120a"}

if __name__ == "__main__":
    edits, op, device = sys.argv[1:]
    trial = import_module(f"nvrtc_kernels.tools.validation.{op}")
    compare = trial.compare

    def small_cases(device):
        for index, comparison in enumerate(compare(device)):
            if op in ("fp8", "tma"):  # they need no stand-in
                yield comparison
            elif not comparison.timed:
                yield replace(comparison, timed=index == 0)

    def edit(source):
        return reduce(lambda text, pair: text.replace(*pair), json.loads(edits).items(), source)

    trial.compare = small_cases
    with blackwell_gpu(ARCHS[op], 132, edit=edit, unvalidated=False), pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVRTC_KERNELS_UNVALIDATED", "fp8" * (op == "fp8"))
        child.main(op, int(device))
