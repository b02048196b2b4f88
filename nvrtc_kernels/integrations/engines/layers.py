"""A rank's part of a linear layer or of experts: its weights, their packing, and the call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...checkpoints.algorithms import Algorithm
from ...ops.gemm.problem import LinearProblem
from ...ops.linear.op import linear
from ...ops.moe.op import moe
from ...ops.moe.problem import MoeProblem, rows_per_output
from ...ops.preload import preload
from ...quant.formats import dtype_name
from ...quant.shards import halves_apart, naming
from .weights import Weight


class Linear:
    """`widths` are the rows of each fused shard. Raises ValueError for a layer that no kernel serves."""

    def __init__(
        self,
        name: str,
        algorithm: Algorithm,
        widths: Sequence[int],
        k: int,
        dtype: torch.dtype,
        batch_invariant: bool,
        input_format: str | None = None,
        ranks: tuple[int, int] = (1, 1),  # that share N and K
    ) -> None:
        self.name, self.dtype, self.weight = name, dtype, Weight(algorithm, widths, k, ranks)
        format = self.weight.format.name
        self.problem = LinearProblem(sum(widths), k, format, dtype_name(dtype), batch_invariant, input_format)
        self.weights = [self.weight]

    def tensors(self) -> dict[str, Tensor]:
        return self.weight.tensors()

    def gate(self, activation: str) -> None:
        """Before it is packed. Its calls then give activation(gate) * up."""
        if len(widths := self.weight.widths) != 2 or widths[0] != widths[1]:
            raise ValueError(f"its shards of {widths} rows are not a gate and an up")
        self.problem = replace(self.problem, gated=True, activation=activation)

    def is_unloaded(self, layer: Any) -> bool:
        return self.weight.packed is None and bool(self.weight.unloaded(layer)[1].all())

    def pack(self, layer: Any) -> None:
        with naming(self.name):
            packed = self.weight.pack(layer, self.dtype, self.problem.input_format, self.problem.gated)
        self.weight.codes(layer).packed = packed  # type: ignore[attr-defined]
        preload(packed, activation=self.problem.activation, batch_invariant=self.problem.batch_invariant)

    def unpack(self, layer: Any) -> None:
        self.weight.unpack(layer)

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        w = self.weight.packed
        if w is None:  # an output head that was given another layer's weight, as a draft model's is
            given = getattr(layer, "weight", None)
            if given is not None and given.dtype == x.dtype:
                return torch.nn.functional.linear(x, given, bias)
            if (w := getattr(given, "packed", None)) is None:
                raise ValueError(f"{self.name}: the checkpoint lacks {self.weight.unloaded(layer)[0]}")
        return linear(x, w, bias, activation=self.problem.activation, batch_invariant=self.problem.batch_invariant)


@dataclass(frozen=True)
class Function:
    """What an engine's experts compute, besides their two products."""

    activation: str
    limit: float | None = None
    bias_name: str = ""  # after w13_ and w2_, if they have biases
    interleaved: bool = False  # whether the gate's rows and up's take turns
    weights_on_input: bool = False  # for one expert to a token


class Experts:
    """Raises ValueError for experts that no kernel serves."""

    def __init__(
        self,
        name: str,
        algorithm: Algorithm,
        function: Function,
        shape: tuple[int, int, int],  # this rank's experts, the hidden size, and this rank's width
        dtype: torch.dtype,
        batch_invariant: bool,
        input_format: str | None = None,
        ranks: int = 1,  # that share the width
    ) -> None:
        self.name, self.function, self.dtype, (experts, hidden, width) = name, function, dtype, shape
        if function.interleaved and algorithm.format == "mxfp4":  # gpt-oss's loaders give each rank whole blocks
            width += -width % 32
        self.is_padded = width > shape[2]
        widths = [width] * rows_per_output(function.activation)
        options: dict[str, Any] = {"experts": experts, "interleaved": function.interleaved}
        self.up = Weight(algorithm, widths, hidden, (ranks, 1), prefix="w13_", **options)
        self.down = Weight(algorithm, [hidden], width, (1, ranks), prefix="w2_", experts=experts)
        self.weights = [self.up, self.down]
        formats = self.up.format.name, self.down.format.name
        settings: Any = dtype_name(dtype), batch_invariant, input_format, function.limit, bool(function.bias_name)
        self.problem = MoeProblem(experts, hidden, width, *formats, function.activation, *settings)
        self.local_ids: Tensor | None = None
        self.biases: dict[str, Any] = {}

    def tensors(self) -> dict[str, Tensor]:
        found = self.up.tensors() | self.down.tensors()
        for each in self.weights if self.function.bias_name else ():
            found[each.prefix + self.function.bias_name] = torch.zeros(*each.stack, sum(each.widths), dtype=self.dtype)
        return found

    def pack(self, layer: Any, expert_map: Tensor | None = None) -> None:
        """`expert_map` gives each of the model's experts its number on this rank, or -1."""
        p = self.problem
        with naming(self.name):
            up, down = self.stacks = tuple(each.pack(layer, self.dtype, p.input_format) for each in self.weights)
        for name, each in zip(("up_bias", "down_bias"), self.weights, strict=True) if p.has_bias else ():
            bias = getattr(layer, each.prefix + self.function.bias_name).data
            self.biases[name] = _held(self.biases.get(name), halves_apart(bias) if each.interleaved else bias)
        if expert_map is not None:  # a padding token's id, -1, picks the added entry
            self.local_ids = _held(self.local_ids, torch.nn.functional.pad(expert_map.to(up.device), (0, 1), value=-1))
        preload(
            up, down, activation=p.activation, limit=p.limit, has_bias=p.has_bias, batch_invariant=p.batch_invariant
        )

    def unpack(self, layer: Any) -> None:
        for each in self.weights:
            each.unpack(layer)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, factor: float | None = None) -> Tensor:
        """`factor` multiplies the result."""
        if self.local_ids is not None:
            ids = self.local_ids[ids]
        if self.function.weights_on_input:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        if factor is not None and factor != 1:
            weights = weights.float() * factor
        p, (up, down) = self.problem, self.stacks
        options: dict[str, Any] = {"activation": p.activation, "limit": p.limit, "batch_invariant": p.batch_invariant}
        return moe(x, up, down, ids, weights, **options, **self.biases)


def _held(before: Tensor | None, values: Tensor) -> Tensor:
    """After a reload, at the address that captured graphs hold."""
    return values.clone() if before is None else before.copy_(values)
