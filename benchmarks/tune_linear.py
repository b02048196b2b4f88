"""Times the tilings that the rules rank highest for one layer, to show how good their choice is.

python benchmarks/tune_linear.py 4096 14336 --format nvfp4 --rows 16
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.ops.gemm.fp8 import wants_fp8
from nvrtc_kernels.ops.gemm.plan import bucket_of
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.plan import choose_tiling
from nvrtc_kernels.ops.linear.rule import candidates
from nvrtc_kernels.ops.linear.runner import Runner
from nvrtc_kernels.tools.bench.contenders import Workload, relative_error
from nvrtc_kernels.tools.bench.linear import time_layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n", type=int)
    parser.add_argument("k", type=int)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--input-format")
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--count", type=int, default=12)
    options = parser.parse_args()
    problem = LinearProblem(options.n, options.k, options.format, options.dtype, input_format=options.input_format)
    if problem.input_format and not wants_fp8(problem, options.rows):
        parser.error(f"{options.rows} rows keep 16-bit activations")
    runner, bucket = Runner(problem, 0), bucket_of(options.rows)
    target = runner.target
    chosen = choose_tiling(problem, target, bucket)
    others = (each for tiling in candidates(problem, target, bucket) for each in tiling.schedules())
    costs = {tiling: tiling.cost(problem, target, bucket) for tiling in (chosen, *others)}
    tilings = list(dict.fromkeys([chosen, *sorted(costs, key=costs.get)[: options.count]]))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tiling: Slot(tiling.program(problem, target)).obtain(), tilings))

    work = Workload(problem)
    x, exact = work.inputs(options.rows)
    layers = [partial(runner.run, tiles=w._tiles, scales=w._scales, bias=None, out=None) for w in work.copies()]
    for tiling in tilings:
        runner.resolve(options.rows, tiling)
        figures = f"{time_layers(layers, x):8.2f} us  error {relative_error(layers[0](x), exact):.1e}"
        print(f"{'*' if tiling == chosen else ' '} {figures}  cost {costs[tiling]:9.0f}  {tiling}")


if __name__ == "__main__":
    main()
