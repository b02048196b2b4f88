"""Times linear layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ...errors import KernelError, UnsupportedError
from ...ops.gemm.problem import LinearProblem
from .contenders import Layer, Workload, relative_error
from .floor import floor_us
from .timing import Call, graph_us, host_us

# Well above what any of the libraries' rounding explains, by input_format.
_WORST_ERROR = {None: 2e-2, "fp8": 8e-2}


@dataclass(frozen=True)
class Cell:
    n: int
    k: int
    format: str
    dtype: str
    rows: int
    us: dict[str, float]  # by contender
    errors: dict[str, float]  # relative, against fp32
    interleaved_us: dict[str, float]  # with a small torch kernel after each call, whose time is included
    host_us: dict[str, float]


def gpu_name() -> str:
    if not torch.cuda.is_available():
        raise UnsupportedError("bench needs a GPU, and torch sees none")
    return torch.cuda.get_device_name()


def time_layers(layers: Sequence[Layer], x: torch.Tensor, between: Call | None = None, replays: int = 9) -> float:
    # With many rows the arithmetic is all that counts, and a few calls are enough.
    chosen, at_least = (layers[:4], 4) if len(x) > 256 else (layers, 24)
    return graph_us([partial(layer, x) for layer in chosen], at_least=at_least, between=between, replays=replays)


def measure(
    problem: LinearProblem, rows: Sequence[int], *, interleaved: bool = False, host: bool = False
) -> Iterator[Cell]:
    """Checks, then times, every contender at each number of rows."""
    torch.manual_seed(0)
    work = Workload(problem)
    contenders = work.contenders(problem.batch_invariant)
    between = partial(torch.zeros(4096, dtype=work.dtype, device="cuda").add_, 1)
    floor, interleaved_floor = floor_us(work.nbytes), floor_us(work.nbytes, between) if interleaved else None
    for m in rows:
        x, exact = work.inputs(m)
        cell = Cell(problem.n, problem.k, problem.format, problem.dtype, m, {"floor": floor}, {}, {}, {})
        if interleaved_floor is not None:
            cell.interleaved_us["floor"] = interleaved_floor
        for name, ways in contenders.items():
            errors = [relative_error(layers[-1](x), exact) for layers in ways]
            if not all(error < _WORST_ERROR[problem.input_format] for error in errors):
                raise KernelError(f"{name} is wrong for {problem} at {m} rows: relative errors {errors}")
            cell.errors[name] = max(errors)
            cell.us[name] = min(time_layers(layers, x) for layers in ways)
            if interleaved:
                cell.interleaved_us[name] = min(time_layers(layers, x, between) for layers in ways)
        if host:
            calls = [(name, partial(layers[0], x)) for name, ways in contenders.items() for layers in ways]
            for (name, _), us in zip(calls, host_us([call for _, call in calls]), strict=True):
                cell.host_us[name] = min(us, cell.host_us.get(name, us))
        yield cell
