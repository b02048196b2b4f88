"""Times the norm with its residual, beside torch's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import KernelError
from ...ops.rowwise.op import rms_norm
from ...ops.rowwise.plan import NormProblem
from ...quant.packed import TORCH_DTYPES
from .contenders import relative_error
from .timing import graph_us, host_us

_EPS = 1e-6
_WORST_ERROR = 5e-3  # bf16's rounding explains 2e-3


@dataclass(frozen=True)
class Cell:
    k: int
    dtype: str
    rows: int
    us: dict[str, float]  # by contender
    errors: dict[str, float]  # relative, against fp32
    host_us: dict[str, float]


def _torch(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight, _EPS), total


def measure(problem: NormProblem, rows: Sequence[int], host: bool) -> Iterator[Cell]:
    """As in a model, the inputs come from L2 where they fit."""
    torch.manual_seed(0)
    random = partial(torch.randn, dtype=TORCH_DTYPES[problem.dtype], device="cuda")
    for m in rows:
        (x, residual), weight = random(2, m, problem.k), random(problem.k)
        calls: dict[str, Callable[[], Any]] = {"ours": partial(rms_norm, x, weight, _EPS, residual=residual)}
        calls |= {"torch": partial(_torch, x, weight, residual)}
        exact, cell = (
            _torch(x.float(), weight.float(), residual.float())[0],
            Cell(problem.k, problem.dtype, m, {}, {}, {}),
        )
        for name, call in calls.items():
            cell.errors[name] = error = relative_error(call()[0], exact)
            if not error < _WORST_ERROR:
                raise KernelError(f"{name} is wrong for {problem} at {m} rows: relative error {error}")
            cell.us[name] = graph_us([call])
        if host:
            cell.host_us.update(zip(calls, host_us([*calls.values()]), strict=True))
        yield cell
