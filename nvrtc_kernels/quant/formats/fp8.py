"""FP8: E4M3 codes with fp32 scales. "fp8" has one per tensor or per row, and "fp8_block" one per 128 x 128 block."""

import torch
from torch import Tensor

from . import FORMATS, FP8_BLOCK
from .checks import as_floats, is_per_row, row_shapes, spelled
from .codec import Checkpoint, float_slices, joined, scale_for
from .minifloat import E4M3_MAX, MinifloatCodec, round_e4m3
from .parts import Shape, block_grid


class FormatCodec(MinifloatCodec):
    def parse(self, codes: Tensor, shape: Shape, weight_scale: object) -> Checkpoint:
        scale, asked = as_floats("weight_scale", weight_scale, codes.device), self.format
        experts, (rows, columns) = shape[:-2], block_grid(*shape[-2:])
        if asked.has_row_scales and is_per_row(scale, shape):
            format = asked
        elif scale.shape in ((*experts, rows, columns), (*experts, rows, 1, columns, 1)):
            format = FORMATS["fp8_block"]
        else:
            others = f"be a scalar, have shape {row_shapes(shape)} or " if asked.has_row_scales else ""
            raise ValueError(
                f"weight_scale of a {spelled(shape)} {asked.name} weight must {others}have shape "
                f"{[*experts, rows, columns]} (per 128 x 128 block), not {list(scale.shape)}"
            )
        self.check_codes(codes)
        return Checkpoint(format, codes, scale, None)

    def quantize(self, dense: Tensor, row_amax: Tensor) -> Checkpoint:
        if self.format.has_block_scales:
            codes, scale = joined(_quantize_blocks(values) for _, values in float_slices(dense))
        else:
            scale = scale_for(row_amax, E4M3_MAX)
            divisors = scale.expand(len(dense))[:, None]
            codes = torch.cat([round_e4m3(values / divisors[rows]) for rows, values in float_slices(dense)])
        return Checkpoint(self.format, codes.view(torch.uint8), scale, None)


def _quantize_blocks(values: Tensor) -> tuple[Tensor, Tensor]:
    n, k = values.shape
    rows, columns = block_grid(n, k)
    blocks = torch.nn.functional.pad(values, (0, -k % FP8_BLOCK, 0, -n % FP8_BLOCK))
    blocks = blocks.view(rows, FP8_BLOCK, columns, FP8_BLOCK)
    scales = scale_for(blocks.abs().amax((1, 3)), E4M3_MAX)
    return round_e4m3((blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[:n, :k]), scales
