"""The kernels for FP8 activations against plain torch. Their timings stand beside those with 16-bit activations."""

from collections.abc import Iterator
from functools import partial

import torch

from ...ops.gemm.reference import linear_reference
from ...ops.linear.op import linear
from ...ops.moe.op import moe
from ...ops.moe.problem import MoeProblem
from ...ops.moe.reference import moe_reference
from ...quant.formats import get_format
from ...quant.inputs import FP8
from ...quant.packed import PackedWeight
from ...quant.quantize import quantized
from ..bench.contenders import packed
from .comparison import Comparison

# A format for each decoder and each interval of promotion, with N, K and the rows.
CHECKED = (
    ("fp8", 4641, 4112, 33),
    ("fp8_block", 1352, 672, 300),
    ("fp8_block_32x32", 137, 336, 70),
    ("nvfp4", 1352, 672, 1100),
    ("mxfp4", 200, 2080, 129),
    ("int4_g32_zp", 200, 672, 200),
    ("int4_g128_zp", 4641, 640, 200),
)
EXPERT_FORMATS = ("fp8", "fp8_block", "nvfp4")
TIMED = (("fp8", 256), ("fp8", 4096), ("fp8_block", 4096), ("nvfp4", 4096))


def compare(device: int) -> Iterator[Comparison]:
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)

    def weights(format: str, *shape: int) -> tuple[PackedWeight, PackedWeight]:
        """For FP8 activations, and for 16-bit ones."""
        stored = quantized(randn(shape) * shape[-1] ** -0.5, get_format(format))
        return packed(stored, torch.bfloat16, FP8), packed(stored, torch.bfloat16)

    for format, n, k, m in CHECKED:
        w, x, bias = weights(format, n, k)[0], randn(m, k), randn(n)
        exact = partial(linear_reference, x, w._tiles, w._scales, bias, format, n, fp8=True)
        yield Comparison(
            f"{format} {n} x {k}, M = {m}", partial(linear, x, w, bias), exact, 2 * torch.finfo(x.dtype).eps
        )

    for format in EXPERT_FORMATS:
        problem, x = MoeProblem(4, 384, 256, format, format, input_format=FP8), randn(600, 384)
        up, down = (weights(format, 4, layer.n, layer.k)[0] for layer in (problem.up, problem.down))
        routes = torch.randint(-1, 4, (600, 2), device=device), randn(600, 2)
        stacks = (up._tiles, up._scales, None), (down._tiles, down._scales, None)
        exact = partial(moe_reference, problem, x, *stacks, *routes)
        # An activation that lies near a tie may round to either E4M3 neighbour.
        yield Comparison(f"{format} experts", partial(moe, x, up, down, *routes), exact, 0.08)

    for format, m in TIMED:
        x = randn(m, 4096)
        native, plain = (partial(linear, x, w) for w in weights(format, 14336, 4096))
        yield Comparison(f"{format} 14336 x 4096, M = {m}", native, plain, 0.15, timed=True)
