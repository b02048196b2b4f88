"""Every quantised layer of one Qwen3.8-27B decode step in one CUDA graph, beside the floor and Humming.

The weights are random and each layer has its own: 17.6 GB per library. Layers are fused as engines run them.
"""

import copy
import importlib.util
import json
from collections import Counter
from functools import partial

import torch

import nvrtc_kernels as nk
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.tools.bench import humming
from nvrtc_kernels.tools.bench.contenders import Workload, relative_error
from nvrtc_kernels.tools.bench.floor import floor_us
from nvrtc_kernels.tools.bench.timing import graph_us

QKV, QKVZ, OUT = (LinearProblem(n, k, "fp8") for n, k in ((14336, 5120), (16384, 5120), (5120, 6144)))
UP, DOWN, HEAD = (LinearProblem(n, k, "nvfp4") for n, k in ((34816, 5120), (5120, 17408), (248320, 5120)))
STEP = [layer for index in range(64) for layer in (QKV if index % 4 == 3 else QKVZ, OUT, UP, DOWN)] + [HEAD]


def measure(rows: tuple[int, ...] = (1, 9)) -> list[dict[str, object]]:
    torch.manual_seed(0)
    works = {problem: Workload(problem) for problem in dict.fromkeys(STEP)}
    floor = sum(count * floor_us(works[problem].nbytes) for problem, count in Counter(STEP).items())
    contenders = {"ours": [[partial(nk.linear, w=copy.deepcopy(works[problem].packed)) for problem in STEP]]}
    if importlib.util.find_spec("humming"):
        peers = {each: humming.layers(works[each].stored, torch.bfloat16, n) for each, n in Counter(STEP).items()}
        layers = [peers[problem].pop() for problem in STEP]
        contenders["humming"] = [[humming.dense(layer, pdl) for layer in layers] for pdl in (False, True)]
    cells = []
    for m in rows:
        inputs = {problem: work.inputs(m) for problem, work in works.items()}
        times = {"floor": floor}
        for name, ways in contenders.items():
            steps = [[partial(f, inputs[problem][0]) for f, problem in zip(way, STEP, strict=True)] for way in ways]
            for step in steps:
                errors = [relative_error(call(), inputs[problem][1]) for call, problem in zip(step, STEP, strict=True)]
                assert all(error < 2e-2 for error in errors), f"{name} is wrong"
            times[name] = min(len(STEP) * graph_us(step, at_least=1) for step in steps)
        cells.append({"rows": m, "us": times})
    return cells


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
