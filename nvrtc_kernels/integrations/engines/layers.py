"""A rank's part of a linear layer or of experts: the tensors that an engine loads, their packing, and the call.

The tensors have ModelOpt's names and are parameters of the engine's module. Packing leaves the tiles in the weight's
parameter and empties the block scales, so a layer is held once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.gemm.problem import LinearProblem
from ...ops.linear.op import linear
from ...ops.moe.op import moe
from ...ops.moe.problem import MoeProblem
from ...ops.preload import preload
from ...quant.formats import FP8_BLOCK, dtype_name
from ...quant.formats.parts import block_grid
from ...quant.packed import PackedWeight, pack_weight
from ...quant.shards import naming
from .policy import Algorithm

_E4M3 = torch.float8_e4m3fn


def _unloaded(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Scales start as NaN, so that one which the checkpoint lacks is noticed."""
    return torch.full(shape, torch.nan, dtype=dtype)


class _Weight:
    """One matrix or stack, as the parameters whose names start with `prefix`."""

    def __init__(self, prefix: str, format: str, dtype: torch.dtype, input_format: str | None) -> None:
        self.prefix, self.format, self.dtype, self.input_format = prefix, format, dtype, input_format
        self.factor_name = prefix + ("weight_scale_2" if format == "nvfp4" else "weight_scale")
        self.packed: PackedWeight | None = None

    def tensors(self, rows: tuple[int, ...], k: int, shards: tuple[int, ...]) -> dict[str, Tensor]:
        # FP8 activations get a scale for each token, which clips none, but the loader needs a place for input_scale.
        tensors = {"input_scale": torch.ones(shards, dtype=torch.float32)}
        if self.format == "nvfp4":
            tensors["weight"] = torch.empty(*rows, k // 2, dtype=torch.uint8)
            tensors["weight_scale"] = _unloaded(*rows, k // 16, dtype=_E4M3)
        else:
            tensors["weight"] = torch.empty(*rows, k, dtype=_E4M3)
        return {self.prefix + name: tensor for name, tensor in tensors.items()} | {self.factor_name: _unloaded(*shards)}

    def pack(self, layer: Any, factors: Tensor) -> PackedWeight:
        """A reload goes to the same addresses, which captured graphs hold."""
        weight, scale = self._parameters(layer)
        if self.packed is not None and weight.shape == self.packed._tiles.shape:
            return self.packed
        if factors.isnan().any():
            raise ValueError(f"{self.factor_name} is NaN, or the checkpoint lacks it for a part of the layer")
        scales, factor = (scale.data, factors) if self.format == "nvfp4" else (factors, None)
        if self.packed is None:
            self.packed = pack_weight(
                weight.data, scales, factor, self.format, dtype=self.dtype, input_format=self.input_format
            )
        else:
            self.packed.copy_(weight.data, scales, factor)
        weight.data = self.packed._tiles
        if self.format == "nvfp4":
            scale.data = scale.new_empty(0)
        return self.packed

    def unpack(self, layer: Any) -> None:
        weight, scale = self._parameters(layer)
        if self.packed is not None and weight.shape == self.packed._tiles.shape:
            weight.data, block_scales, _ = self.packed._checkpoint().tensors()
            if self.format == "nvfp4":
                scale.data = block_scales

    def _parameters(self, layer: Any) -> tuple[Tensor, Tensor]:
        return getattr(layer, f"{self.prefix}weight"), getattr(layer, f"{self.prefix}weight_scale")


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
    ) -> None:
        self.problem = LinearProblem(sum(widths), k, algorithm.format, dtype_name(dtype), batch_invariant, input_format)
        if algorithm.format == "fp8_block" and any(size % FP8_BLOCK for size in (*widths, k)):
            raise ValueError(f"its shards of {list(widths)} x {k} end inside a scale block of {FP8_BLOCK}")
        self.name, self.widths, self.per_row = name, list(widths), algorithm.per_row
        self.weight = _Weight("", algorithm.format, dtype, input_format)

    def tensors(self) -> dict[str, Tensor]:
        n, k = self.problem.n, self.problem.k
        tensors = self.weight.tensors((n,), k, (len(self.widths),))
        if self.per_row:
            tensors["weight_scale"] = _unloaded(n)
        elif self.problem.format == "fp8_block":
            rows, columns = block_grid(n, k)
            tensors["weight_scale"] = _unloaded(rows, 1, columns, 1)
        return tensors

    def is_unloaded(self, layer: Any) -> bool:
        return bool(getattr(layer, self.weight.factor_name).isnan().all())

    def pack(self, layer: Any) -> None:
        factors = getattr(layer, self.weight.factor_name).data
        if factors.dim() == 1 and not self.per_row:  # each shard keeps its own
            factors = torch.cat([factor.expand(width) for factor, width in zip(factors, self.widths, strict=True)])
        with naming(self.name):
            layer.weight.packed = self.weight.pack(layer, factors)
        preload(layer.weight.packed, batch_invariant=self.problem.batch_invariant)

    def unpack(self, layer: Any) -> None:
        self.weight.unpack(layer)

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        w = self.weight.packed
        if w is None:  # an output head that was given another layer's weight, as a draft model's is
            if layer.weight.dtype == x.dtype:
                return torch.nn.functional.linear(x, layer.weight, bias)
            if (w := getattr(layer.weight, "packed", None)) is None:
                raise ValueError(f"{self.name}: the checkpoint lacks {self.weight.factor_name}")
        return linear(x, w, bias, batch_invariant=self.problem.batch_invariant)


class Experts:
    """Raises ValueError for experts that no kernel serves."""

    def __init__(
        self,
        name: str,
        algorithm: Algorithm,
        activation: str,
        shape: tuple[int, int, int],  # this rank's experts, the hidden size, and this rank's width
        dtype: torch.dtype,
        batch_invariant: bool,
        input_format: str | None = None,
    ) -> None:
        self.name, format = name, algorithm.format
        self.problem = MoeProblem(*shape, format, format, activation, dtype_name(dtype), batch_invariant, input_format)
        self.up, self.down = (_Weight(prefix, format, dtype, input_format) for prefix in ("w13_", "w2_"))
        self.local_ids: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        p = self.problem
        up = self.up.tensors((p.experts, p.up.n), p.hidden, (p.experts, 1 + p.gated))
        return up | self.down.tensors((p.experts, p.hidden), p.width, (p.experts,))

    def pack(self, layer: Any, expert_map: Tensor | None = None) -> None:
        """`expert_map` gives each of the model's experts its number on this rank, or -1."""
        with naming(self.name):
            up, down = (each.pack(layer, getattr(layer, each.factor_name).data) for each in (self.up, self.down))
        self.stacks = up, down
        if expert_map is not None:  # a padding token's id, -1, picks the added entry
            ids = torch.nn.functional.pad(expert_map.to(up.device), (0, 1), value=-1)
            self.local_ids = ids if self.local_ids is None else self.local_ids.copy_(ids)
        preload(up, down, activation=self.problem.activation, batch_invariant=self.problem.batch_invariant)

    def unpack(self, layer: Any) -> None:
        self.up.unpack(layer)
        self.down.unpack(layer)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, factor: float | None = None) -> Tensor:
        """`factor` multiplies the result."""
        if self.local_ids is not None:
            ids = self.local_ids[ids]
        if factor is not None and factor != 1:
            weights = weights.float() * factor
        p = self.problem
        return moe(x, *self.stacks, ids, weights, activation=p.activation, batch_invariant=p.batch_invariant)
