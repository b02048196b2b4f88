"""Times a router, beside the same work in torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...errors import KernelError
from ...ops.router.op import route
from ...ops.router.selection import Selection
from ...quant.packed import TORCH_DTYPES
from .timing import copies_for, graph_us

# The experts, the hidden size, and how they are chosen.
MODELS = {
    "qwen3-30b-a3b": (128, 2048, Selection(8)),
    "deepseek-v3": (256, 7168, Selection(8, "sigmoid", 8, 4, True, 2.5)),
}


@dataclass(frozen=True)
class Cell:
    model: str
    dtype: str
    rows: int
    us: dict[str, float]


def measure(model: str, dtype: str, rows: Sequence[int]) -> Iterator[Cell]:
    """As in a model, the weights come from memory. torch's time is that of its matmul alone."""
    torch.manual_seed(0)
    (experts, hidden, how), random = MODELS[model], partial(torch.randn, dtype=TORCH_DTYPES[dtype], device="cuda")
    weights = random(copies_for(2 * experts * hidden), experts, hidden) * hidden**-0.5
    bias = random(experts).float() / 20 if how.groups > 1 else None
    for m in rows:
        x = random(m, hidden)

        def ours(weight: Tensor, x: Tensor = x) -> tuple[Tensor, Tensor]:
            return route(x, weight, selection_bias=bias, **how._asdict())

        expected, _ = how.reference(x.double() @ weights[0].double().T, bias, None)
        if (wrong := (ours(weights[0])[0] != expected).any(1).sum()) > m // 100:  # rounding decides a few close choices
            raise KernelError(f"the router of {model} chose other experts for {wrong} of {m} tokens")
        calls: dict[str, Callable[..., object]] = {
            "ours": ours,
            "torch's matmul": partial(torch.nn.functional.linear, x),
        }
        yield Cell(
            model, dtype, m, {name: graph_us([partial(call, w) for w in weights]) for name, call in calls.items()}
        )
