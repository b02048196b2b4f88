"""One random weight, and each library's way to multiply by it. Every call has its own copy of the weight."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.gemm.problem import LinearProblem
from ...ops.linear.op import linear
from ...quant.packed import TORCH_DTYPES, PackedWeight, dequantize, pack_weight
from ...quant.quantize import quantize
from .timing import copies_for

Layer = Callable[[Tensor], Tensor]


class Workload:
    def __init__(self, problem: LinearProblem) -> None:
        self.n, self.k, self.format = n, k, format = problem.n, problem.k, problem.format
        self.dtype = dtype = TORCH_DTYPES[problem.dtype]
        self.stored = quantize(torch.randn(n, k, dtype=dtype, device="cuda").mul_(k**-0.5), format)
        self.nbytes = self.stored[0].nbytes + self.stored[1].nbytes
        self.packed = pack_weight(*self.stored, format, dtype=dtype)
        self.dense = dequantize(self.packed)

    def inputs(self, rows: int) -> tuple[Tensor, Tensor]:
        """Random activations, and their product in fp32."""
        x = torch.randn(rows, self.k, dtype=self.dtype, device="cuda")
        return x, x.float() @ self.dense.T

    def copies(self) -> list[PackedWeight]:
        return [copy.deepcopy(self.packed) for _ in range(copies_for(self.nbytes))]

    def ours(self, batch_invariant: bool) -> list[Layer]:
        return [partial(linear, w=w, batch_invariant=batch_invariant) for w in self.copies()]

    def cublas(self) -> list[Layer]:
        """On unquantised 16-bit weights."""
        copies = (self.dense.to(self.dtype) for _ in range(copies_for(2 * self.n * self.k)))
        return [partial(torch.mm, mat2=w.T) for w in copies]

    def humming(self) -> list[list[Layer]]:
        """With and without PDL; empty if Humming is absent or is not compared on this format."""
        if self.format not in ("nvfp4", "fp8") or importlib.util.find_spec("humming") is None:
            return []
        twins = humming_layers(self.stored, self.dtype, copies_for(self.nbytes))
        return [twins, [partial(twin, use_pdl=True) for twin in twins]]


def humming_layers(
    stored: tuple[Tensor, Tensor, Tensor | None], dtype: torch.dtype, copies: int, pad_n: int = 256
) -> list[Any]:
    """Copies of an NVFP4 or FP8 weight, or of a stack of them, as Humming's layers."""
    from humming.layer import HummingLayer

    weight, scale, global_scale = stored
    config = {"quant_method": "fp8"} if global_scale is None else {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = HummingLayer(
        shape_n=weight.shape[-2],
        shape_k=weight.shape[-1] * (1 if global_scale is None else 2),
        num_experts=len(weight) if weight.dim() == 3 else None,
        weight_config=config,
        torch_dtype=dtype,
        pad_n_to_multiple=pad_n,
        pad_k_to_multiple=128,
    ).cuda()
    layer.weight.data.copy_(weight)
    layer.weight_scale.data.copy_(scale)
    if global_scale is not None:
        layer.weight_scale_2.data.copy_(global_scale)
    layer.transform()
    twins = [copy.copy(layer) for _ in range(copies)]
    for twin in twins:
        twin._parameters, twin._buffers = copy.deepcopy((layer._parameters, layer._buffers))
    return twins


def relative_error(y: Tensor, exact: Tensor) -> float:
    return float((y.float() - exact).norm() / exact.norm())
