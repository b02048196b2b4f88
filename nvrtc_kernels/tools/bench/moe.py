"""Times layers of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ...errors import KernelError
from ...ops.moe.problem import MoeProblem
from .contenders import relative_error
from .floor import floor_us
from .moe_contenders import Workload
from .timing import graph_us, host_us

# Well above what any of the libraries' rounding explains, by input_format.
_WORST_ERROR = {None: 3e-2, "fp8": 0.12}
# The layers that `bench` times by name, each with the number of experts that a token chooses.
MODELS = {
    "nemotron-3-super": (MoeProblem(512, 1024, 2688, "nvfp4", "nvfp4", "relu2"), 22),
    "qwen3-30b-a3b": (MoeProblem(128, 2048, 768, "nvfp4", "nvfp4", "swiglu"), 8),
    "deepseek-v3": (MoeProblem(32, 7168, 2048, "nvfp4", "nvfp4", "swiglu"), 8),  # one rank's experts of eight
}


@dataclass(frozen=True)
class Cell:
    experts: int
    top_k: int
    hidden: int
    width: int
    activation: str
    format: str
    dtype: str
    rows: int  # tokens
    us: dict[str, float]  # by contender; the floor reads the touched experts' bytes
    errors: dict[str, float]  # relative, against fp32
    interleaved_us: dict[str, float]  # with a small torch kernel after each call, whose time is included
    host_us: dict[str, float]


def measure(
    problem: MoeProblem, top_k: int, rows: Sequence[int], *, interleaved: bool = False, host: bool = False
) -> Iterator[Cell]:
    """Checks, then times, every contender's whole op at each number of tokens."""
    if not 1 <= top_k <= problem.experts:
        raise ValueError(f"top_k must be from 1 to the number of experts, {problem.experts}, not {top_k}")
    torch.manual_seed(0)
    work = Workload(problem)
    between = partial(torch.zeros(4096, dtype=work.dtype, device="cuda").add_, 1)
    format = "+".join(dict.fromkeys([problem.up_format, problem.down_format]))
    layer = problem.experts, top_k, problem.hidden, problem.width, problem.activation, format, problem.dtype
    for tokens in rows:
        batch = work.batch(tokens, top_k)
        contenders = {"ours": [work.ours(batch)], "humming": work.humming(batch)}
        contenders = {name: ways for name, ways in contenders.items() if ways}
        exact, cell = work.exact(batch), Cell(*layer, tokens, {"floor": floor_us(batch.touched_bytes)}, {}, {}, {})
        time = partial(graph_us, at_least=4 if tokens > 256 else 24)
        if interleaved:
            cell.interleaved_us["floor"] = floor_us(batch.touched_bytes, between)
        for name, ways in contenders.items():
            errors = [relative_error(calls[-1](), exact) for calls in ways]
            if not all(error < _WORST_ERROR[problem.input_format] for error in errors):
                raise KernelError(f"{name} is wrong for {problem} at {tokens} tokens: relative errors {errors}")
            cell.errors[name] = max(errors)
            cell.us[name] = min(time(calls) for calls in ways)
            if interleaved:
                cell.interleaved_us[name] = min(time(calls, between=between) for calls in ways)
            if host:
                cell.host_us[name] = min(host_us([calls[0] for calls in ways], repeats=50))
        yield cell
