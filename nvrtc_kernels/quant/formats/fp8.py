"""FP8: E4M3 codes with fp32 scales. "fp8" has one per tensor or per row, and "fp8_block" one per block.

A block's sides are 128, 64 or 32, and the shape of the scales shows which.
"""

import torch
from torch import Tensor

from . import FORMATS, Format
from .checks import as_floats, is_per_row, row_shapes, spelled
from .codec import Checkpoint, e8m0_values, float_slices, joined, scale_for
from .minifloat import E4M3_MAX, MinifloatCodec, round_e4m3
from .parts import Shape, block_grid

_BLOCK_FORMATS = [format for format in FORMATS.values() if format.family == "fp8_block"]


class FormatCodec(MinifloatCodec):
    def parse(self, codes: Tensor, shape: Shape, weight_scale: object) -> Checkpoint:
        scale, asked = as_floats("weight_scale", _from_e8m0(weight_scale), codes.device), self.format
        # A name stands for finer blocks too, since cutting a weight may refine them.
        rows, columns = asked.block if asked.has_block_scales else _BLOCK_FORMATS[0].block
        allowed = [each for each in _BLOCK_FORMATS if each.block[0] <= rows and each.block[1] <= columns]
        format = next((each for each in allowed if scale.shape in _scale_shapes(shape, each)), None)
        if asked.has_row_scales and is_per_row(scale, shape):
            format = asked
        if format is None:
            others = f"be a scalar, have shape {row_shapes(shape)} or " if asked.has_row_scales else ""
            finer = ", or that of finer blocks with sides of 64 or 32" if allowed[1:] else ""
            raise ValueError(
                f"weight_scale of a {spelled(shape)} {asked.name} weight must {others}have shape "
                f"{list(_scale_shapes(shape, allowed[0])[0])} (per {spelled(allowed[0].block)} block){finer}, "
                f"not {list(scale.shape)}"
            )
        self.check_codes(codes)
        return Checkpoint(format, codes, scale, None)

    def quantize(self, dense: Tensor, row_amax: Tensor) -> Checkpoint:
        if self.format.has_block_scales:
            codes, scale = joined(_quantize_blocks(values, self.format.block) for _, values in float_slices(dense))
        else:
            scale = scale_for(row_amax, E4M3_MAX)
            divisors = scale.expand(len(dense))[:, None]
            codes = torch.cat([round_e4m3(values / divisors[rows]) for rows, values in float_slices(dense)])
        return Checkpoint(self.format, codes.view(torch.uint8), scale, None)


def _from_e8m0(scale: object) -> object:
    """Checkpoints store powers of two as E8M0, or as its bytes. Byte 255 is NaN, and becomes infinity here."""
    if isinstance(scale, Tensor) and scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return e8m0_values(scale.detach().view(torch.uint8))
    return scale


def _scale_shapes(shape: Shape, format: Format) -> tuple[Shape, Shape]:
    """The second is ModelOpt's."""
    *experts, n, k = shape
    rows, columns = block_grid(n, k, format.block)
    return (*experts, rows, columns), (*experts, rows, 1, columns, 1)


def _quantize_blocks(values: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    (n, k), (height, width) = values.shape, block
    rows, columns = block_grid(n, k, block)
    blocks = torch.nn.functional.pad(values, (0, -k % width, 0, -n % height)).view(rows, height, columns, width)
    scales = scale_for(blocks.abs().amax((1, 3)), E4M3_MAX)
    return round_e4m3((blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[:n, :k]), scales
