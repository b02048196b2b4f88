"""Blackwell's linear layers, experts and row-wise kernels with TMA, clusters and PDL, against the same without them."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from ...jit import driver
from ...jit.target import Target
from ...ops.gemm import tma
from ...ops.gemm.problem import LinearProblem
from ...ops.linear.plan import choose_tiling
from ...ops.linear.runner import Runner as LinearRunner
from ...ops.linear.tilings import LinearTiling, Skinny
from ...ops.mm_fp4.problem import QuantizeProblem
from ...ops.mm_fp4.runner import Quantizer
from ...ops.moe.problem import MoeProblem
from ...ops.moe.runner import Runner as MoeRunner
from ...ops.router.plan import RouterProblem
from ...ops.router.runner import Runner as RouterRunner
from ...ops.router.selection import Selection
from ...ops.rowwise.activation import launch_activation
from ...ops.rowwise.rotary import Rotary, launch_rotary
from ...ops.rowwise.runner import launch_norm
from ...quant.inputs import FP8
from ..bench import contenders, moe_contenders
from .comparison import Comparison

# A format for each decoder, with N, K and the size of its clusters. N is at least K, so that a layer can feed itself.
CHECKED = (
    ("nvfp4", 4648, 4112, 1),
    ("fp8", 1352, 672, 2),
    ("fp8_block", 2104, 2080, 4),
    ("mxfp4", 2104, 2080, 2),
    ("int4_g128_zp", 4648, 1280, 4),
)
CHECKED_EXPERTS = ("nvfp4", "fp8_block", "int4_g128_zp")
TIMED = (("nvfp4", 28672, 4096), ("nvfp4", 4096, 14336), ("fp8", 6144, 4096))  # of Llama-3.1-8B
TIMED_EXPERTS = MoeProblem(64, 2048, 768, "nvfp4", "nvfp4")  # half of Qwen3-30B-A3B's
_TOP_K = 8
_EXPERT_COPIES = 8  # so that one token's experts do not fit in L2
_ROUNDING = 4 * torch.finfo(torch.bfloat16).eps  # two products in a row, whose sums have another order


def compare(device: int) -> Iterator[Comparison]:
    targets = tma.variants(driver.device_target(device))[::-1]
    for format, n, k, cluster in CHECKED:
        problem = LinearProblem(n, k, format, batch_invariant=True)
        for rows, tokens in ((3, 8), (13, 16), (70, 32)):
            tilings = [Skinny(2, tokens, 4, each, 2, 1, tokens > 16) for each in (cluster, 1)]
            yield _layer_twice(problem, rows, targets, tilings)
    problem = LinearProblem(1352, 672, "fp8", input_format=FP8)
    yield _layer_twice(problem, 300, targets, [choose_tiling(problem, targets[1], 304)] * 2)

    x = torch.randn(300, 672, dtype=torch.bfloat16, device=device)
    quantizers = (Quantizer(QuantizeProblem(672), device, target) for target in targets)
    native, portable = (lambda each=each: torch.cat(each.run(x, None, False, False), 1) for each in quantizers)
    yield Comparison("fp4_quantize", native, portable, 0)
    native, portable = (partial(_norm_twice, x, target) for target in targets)
    yield Comparison("rms_norm", native, portable, 0)
    native, portable = (partial(_activation_then_rotary, x, target) for target in targets)
    yield Comparison("gated_activation and rotary", native, portable, 0)
    native, portable = (partial(_route, x, target) for target in targets)
    yield Comparison("router", native, portable, 0)

    for format in CHECKED_EXPERTS:
        yield from _experts(MoeProblem(24, 640, 384, format, format), (1, 7, 30, 300), targets, timed=False)
    for format, n, k in TIMED:
        yield from _timed_layer(LinearProblem(n, k, format), targets)
    yield from _experts(TIMED_EXPERTS, (1, 16, 64), targets, timed=True)


def _layer_twice(
    problem: LinearProblem, rows: int, targets: list[Target], tilings: Sequence[LinearTiling]
) -> Comparison:
    """The second launch may start early, and reads what the first writes."""
    w = contenders.Workload(problem).packed
    x = torch.randn(rows, problem.k, dtype=torch.bfloat16, device=w.device)

    def twice(runner: LinearRunner) -> Tensor:
        first, second = x.new_full((2, rows, problem.n), torch.nan)
        runner.run(x, w._tiles, w._scales, None, first)
        return runner.run(first[:, : problem.k], w._tiles, w._scales, None, second)

    runners = [LinearRunner(problem, w.device.index, target) for target in targets]
    for runner, tiling in zip(runners, tilings, strict=True):
        runner.resolve(rows, tiling)
    native, portable = (partial(twice, runner) for runner in runners)
    return Comparison(f"{problem.label}, M = {rows}", native, portable, _ROUNDING)


def _norm_twice(x: Tensor, target: Target) -> Tensor:
    y, total = launch_norm(x, x[0], 1e-6, x.flip(0), 1, target)
    return torch.cat(launch_norm(y, x[1], 1e-6, total, 0, target))


def _route(x: Tensor, target: Target) -> Tensor:
    runner = RouterRunner(RouterProblem(40, x.shape[1]), x.get_device(), target)
    return torch.cat(runner.top_k(runner.logits(x / 32, x[:40], None), Selection(_TOP_K), None, None))


def _timed_layer(problem: LinearProblem, targets: list[Target]) -> Iterator[Comparison]:
    copies = contenders.Workload(problem).copies()  # one weight can fit in these cards' L2
    for rows in (1, 16, 32):
        x = torch.randn(rows, problem.k, dtype=torch.bfloat16, device=copies[0].device)
        runners = (LinearRunner(problem, x.get_device(), target) for target in targets)
        calls = ([partial(each.run, x, w._tiles, w._scales, None, None) for w in copies] for each in runners)
        native, portable = map(_in_rotation, calls)
        yield Comparison(f"{problem.label}, M = {rows}", native, portable, _ROUNDING, True, "linear_skinny")


def _experts(problem: MoeProblem, sizes: tuple[int, ...], targets: list[Target], timed: bool) -> Iterator[Comparison]:
    work = moe_contenders.Workload(problem)
    copies = [deepcopy(work.copies[0]) for _ in range(_EXPERT_COPIES if timed else 1)]
    stacks = [[(w._tiles, w._scales, None) for w in copy] for copy in copies]
    runs = [MoeRunner(problem, copies[0][0].device.index, target).run for target in targets]
    for tokens in sizes:
        batch = work.batch(tokens, _TOP_K)
        routes = batch.routings[0][1], batch.weights
        calls = ([partial(run, batch.x, up, down, *routes, None) for up, down in stacks] for run in runs)
        native, portable = map(_in_rotation, calls)
        case = f"{problem.up_format} experts, {tokens} tokens"
        yield Comparison(case, native, portable, _ROUNDING, timed, "the experts' kernels")


def _in_rotation(calls: Sequence[Callable[[], Tensor]]) -> Callable[[], Tensor]:
    turns = cycle(calls)
    return lambda: next(turns)()


def _activation_then_rotary(x: Tensor, target: Target) -> Tensor:
    """The second launch may start early, and reads what the first writes."""
    positions, rotary = torch.arange(len(x), device=x.device), Rotary(48, x[:, :32].contiguous())
    heads = launch_activation(x[:, :336], x[:, 336:], "swiglu", target)
    return torch.cat(launch_rotary(heads, heads, heads, positions, rotary, None, target))
