"""Times a whole decoder layer in decode, beside the time that reading its weights and its cache takes."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...errors import KernelError
from ...ops.attention.api import flash_attn_with_kvcache
from ...ops.gemm.problem import LinearProblem
from ...ops.linear.normed import norm_linear
from ...ops.rowwise.rotary import Cache, Rotary, rotate
from ...quant.formats import dtype_name
from ...quant.packed import TORCH_DTYPES, PackedWeight
from .contenders import Workload, relative_error
from .floor import floor_us
from .timing import copies_for, graph_us

KEYS, _PAGE, _TABLE_WIDTH = 1024, 64, 2048  # the page table is as wide as an engine's
_WORST_ERROR = 3e-2  # bf16's roundings explain 6e-3


class Sizes(NamedTuple):
    hidden: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int


MODELS = {
    "llama-3.1-8b": Sizes(4096, 14336, 32, 8, 128),
    "llama-3.1-70b": Sizes(8192, 28672, 64, 8, 128),
    "qwen3-4b": Sizes(2560, 9728, 32, 8, 128),
}


@dataclass(frozen=True)
class Cell:
    model: str
    format: str
    dtype: str
    rows: int
    us: dict[str, float]
    errors: dict[str, float]  # relative, against fp32


class Layer:
    """Random weights, with the kernels that the vLLM plugin launches for such a layer.

    A call runs from one layer's rotary to the next one's, since each norm joins the matrices on both of its sides.
    """

    def __init__(self, sizes: Sizes, format: str, dtype: torch.dtype) -> None:
        hidden, width, heads, kv_heads, dim = self.sizes = sizes
        self.widths = [count * dim for count in (heads, kv_heads, kv_heads)]
        shapes = (hidden, heads * dim), (2 * width, hidden), (hidden, width), (sum(self.widths), hidden)
        problems = (
            LinearProblem(*shape, format, dtype_name(dtype), gated=index == 1) for index, shape in enumerate(shapes)
        )
        self.weights = list(map(Workload, problems))
        self.random = partial(torch.randn, dtype=dtype, device="cuda")
        angles = 3 * self.random(KEYS, dim // 2)
        self.rotary = Rotary(dim, torch.cat([angles.cos(), angles.sin()], 1))

    def nbytes(self, rows: int) -> int:
        return sum(each.nbytes for each in self.weights) + 4 * rows * KEYS * self.widths[1]

    def calls(self, rows: int, copies: int) -> tuple[list[Any], Tensor]:
        """Each has its own weights and cache. With the first one's result in fp32."""
        pages = torch.randperm(rows * KEYS // _PAGE, device="cuda").view(rows, -1)
        batch = {"page_table": functional.pad(pages, (0, _TABLE_WIDTH - pages.shape[1])).int()}
        batch["cache_seqlens"] = torch.full((rows,), KEYS, dtype=torch.int32, device="cuda")
        positions, slots = batch["cache_seqlens"].long() - 1, pages[:, -1] * _PAGE + _PAGE - 1
        qkv, residual = self.random(rows, sum(self.widths)), self.random(rows, self.sizes.hidden)

        def run(weights: list[PackedWeight], norms: Tensor, cache: Cache) -> Tensor:
            q, k, v = qkv.split(self.widths, 1)
            q = rotate(q, k, v, positions, self.rotary, cache)[0].view(rows, 1, self.sizes.heads, -1)
            y = flash_attn_with_kvcache(q, cache.k, cache.v, causal=True, **batch)  # type: ignore[arg-type]
            y, total = norm_linear(
                y.view(rows, -1), norms[0], weights[1], residual=residual, activation="swiglu", first=weights[0]
            )
            found: Tensor = norm_linear(y, norms[1], weights[3], residual=total, first=weights[2])[0]
            return found

        calls = []
        for _ in range(copies):
            k, v = self.random(2, pages.numel(), _PAGE, self.sizes.kv_heads, self.sizes.head_dim)
            weights = [copy.deepcopy(each.packed) for each in self.weights]
            calls.append(partial(run, weights, self.random(2, self.sizes.hidden), Cache(k, v, slots)))
        _, norms, cache = calls[0].args
        return calls, self._exact(
            qkv.float(), residual.float(), norms.float(), [each[pages].float() for each in cache[:2]]
        )

    def _exact(self, projected: Tensor, total: Tensor, norms: Tensor, cached: list[Tensor]) -> Tensor:
        out, gate_up, down, qkv = (each.dense.T for each in self.weights)
        cos, sin = self.rotary.table[-1].float().chunk(2)
        heads = projected.split(self.widths, 1)
        q, k, v = (each.unflatten(1, (-1, self.sizes.head_dim)) for each in heads)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        keys, values = (each.flatten(1, 2) for each in cached)
        keys[:, -1], values[:, -1] = k, v
        scores = torch.einsum("bhgd,bkhd->bhgk", q.unflatten(1, (self.sizes.kv_heads, -1)), keys) * q.shape[-1] ** -0.5
        total = total + torch.einsum("bhgk,bkhd->bhgd", scores.softmax(-1), values).flatten(1) @ out
        gate, up = (functional.rms_norm(total, total.shape[1:], norms[0], 1e-6) @ gate_up).chunk(2, 1)
        total = total + functional.silu(gate) * up @ down
        return functional.rms_norm(total, total.shape[1:], norms[1], 1e-6) @ qkv


def measure(model: str, format: str, dtype: str, rows: Sequence[int]) -> Iterator[Cell]:
    """The floor is a layer's share of one long read, as in a whole model."""
    torch.manual_seed(0)
    layer = Layer(MODELS[model], format, TORCH_DTYPES[dtype])
    for count in rows:
        copies = 2 * copies_for(layer.nbytes(count))
        calls, exact = layer.calls(count, copies)
        if not (error := relative_error(calls[0](), exact)) < _WORST_ERROR:
            raise KernelError(f"a layer of {model} is wrong at {count} rows: relative error {error}")
        us = {"ours": graph_us(calls), "floor": floor_us(copies * layer.nbytes(count)) / copies}
        yield Cell(model, format, dtype, count, us, {"ours": error})
