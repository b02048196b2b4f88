"""One random weight, and each library's way to multiply by it. Every call has its own copy of the weight."""

import copy
import sys
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ...ops.gemm.problem import LinearProblem
from ...ops.linear.op import linear
from ...quant.formats.codec import Checkpoint
from ...quant.packed import TORCH_DTYPES, PackedWeight, dequantize, pack_weight
from ...quant.quantize import quantized
from . import humming, vllm_fp8
from .timing import copies_for

Layer = Callable[[Tensor], Tensor]


class Workload:
    def __init__(self, problem: LinearProblem, device: str = "cuda") -> None:
        self.n, self.k = n, k = problem.n, problem.k
        self.dtype = dtype = TORCH_DTYPES[problem.dtype]
        self.stored = quantized(torch.randn(n, k, dtype=dtype, device=device).mul_(k**-0.5), problem.spec)
        self.input_format = problem.input_format
        self.nbytes, self.packed = (
            stored_bytes(self.stored),
            packed(self.stored, dtype, self.input_format, problem.gated),
        )

    @cached_property
    def dense(self) -> Tensor:
        return dequantize(self.packed)

    def inputs(self, rows: int) -> tuple[Tensor, Tensor]:
        """Random activations, and their product in fp32."""
        x = torch.randn(rows, self.k, dtype=self.dtype, device=self.packed.device)
        return x, x.float() @ self.dense.T

    def copies(self, most: int = sys.maxsize) -> list[PackedWeight]:
        return [copy.deepcopy(self.packed) for _ in range(min(most, copies_for(self.nbytes)))]

    def ours(self, batch_invariant: bool) -> list[Layer]:
        return [partial(linear, w=w, batch_invariant=batch_invariant) for w in self.copies()]

    def contenders(self, batch_invariant: bool) -> dict[str, list[list[Layer]]]:
        """Each one's ways to launch, of which the fastest counts."""
        found = {"ours": [self.ours(batch_invariant)], "cublas": [self.cublas()], "humming": self.humming()}
        if self.input_format:
            count, plain = copies_for(self.nbytes), packed(self.stored, self.dtype)
            found["ours, 16 bits"] = [[partial(linear, w=copy.deepcopy(plain)) for _ in range(count)]]
            if self.dtype == torch.bfloat16:  # DeepGEMM gives no other
                found |= {name: [layers] for name, layers in vllm_fp8.peers(self.stored, count).items()}
        return {name: ways for name, ways in found.items() if ways}

    def cublas(self) -> list[Layer]:
        """On unquantised 16-bit weights."""
        copies = (self.dense.to(self.dtype) for _ in range(copies_for(2 * self.n * self.k)))
        return [partial(torch.mm, mat2=w.T) for w in copies]

    def humming(self) -> list[list[Layer]]:
        """With and without PDL; empty if Humming is absent or is not compared on this format."""
        if not humming.serves(self.stored.format, fp8 := bool(self.input_format)):
            return []
        twins = humming.layers(self.stored, self.dtype, copies_for(self.nbytes), fp8=fp8)
        return [[humming.dense(twin, pdl) for twin in twins] for pdl in (False, True)]


def stored_bytes(stored: Checkpoint) -> int:
    """What a kernel must read. Checkpoints pack zero points as tightly as codes."""
    zero_points = 0 if stored.zero_point is None else stored.zero_point.numel() * stored.format.bits // 8
    return stored.weight.nbytes + stored.weight_scale.nbytes + zero_points


def packed(
    stored: Checkpoint, dtype: torch.dtype, input_format: str | None = None, gated: bool = False
) -> PackedWeight:
    return pack_weight(
        *stored.tensors(),
        stored.format.name,
        dtype=dtype,
        zero_point=stored.zero_point,
        input_format=input_format,
        gated=gated,
    )


def relative_error(y: Tensor, exact: Tensor) -> float:
    return float((y.float() - exact).norm() / exact.norm())
