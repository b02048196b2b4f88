"""NVFP4: E2M1 codes, an E4M3 scale for every 16, and a global scale."""

import torch
from torch import Tensor

from .codec import Checkpoint, Recoded, Rows, float_slices, joined, scale_for
from .minifloat import E2M1_MAX, E4M3_MAX, E4M3_NAN, MinifloatCodec, e2m1_values, nearest_e4m3, round_e2m1, round_e4m3
from .parts import Shape


class FormatCodec(MinifloatCodec):
    has_global_scale = True

    def parse(self, codes: Tensor, shape: Shape, weight_scale: object) -> Checkpoint:
        scale = self.scale_bytes(weight_scale, torch.float8_e4m3fn, E4M3_NAN, codes, shape)
        return Checkpoint(self.format, codes, scale, None)

    def typed(self, weight_scale: Tensor) -> Tensor:
        return weight_scale.view(torch.float8_e4m3fn)

    def scale_values(self, scales: Tensor) -> Tensor:
        return self.typed(scales).float()

    def quantize(self, dense: Tensor, row_amax: Tensor) -> Checkpoint:
        factor = scale_for(row_amax, E2M1_MAX * E4M3_MAX)
        codes, scales = joined(_quantize(values, factor) for _, values in float_slices(dense))
        return Checkpoint(self.format, codes, scales, factor)

    def recode(self, rows: Rows) -> Recoded:
        """E4M3 -> E5M3, the top bits of the fp16 value scale * 2^7, in which subnormal scales are normal.

        That leaves no bit for a sign and, in bf16, no zero. So both move into the block's codes.
        """
        codes, magnitudes = move_signs(rows.codes, rows.scales)
        blocks = codes.unflatten(-1, (-1, 8)) * (magnitudes != 0)[..., None]
        widened = (self.scale_values(magnitudes) * 128).half()
        return Recoded(blocks.flatten(-2), ((widened.view(torch.int16) >> 7).to(torch.uint8),))

    def restore(self, recoded: Recoded) -> Rows:
        return Rows(recoded.codes, _e5m3_values(*recoded.fields).to(torch.float8_e4m3fn).view(torch.uint8))

    def decode(self, recoded: Recoded) -> Tensor:
        return e2m1_values(recoded.codes).double() * _e5m3_values(*recoded.fields).repeat_interleave(16, -1)

    def decode_for_fp8(self, recoded: Recoded) -> Tensor:
        return nearest_e4m3(self.decode(recoded), 8)


def move_signs(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales of the same value, with no negative scale."""
    return (codes.unflatten(-1, (-1, 8)) ^ ((scales >> 7) * 0x88)[..., None]).flatten(-2), scales & 0x7F


def _e5m3_values(scales: Tensor) -> Tensor:
    return (scales.to(torch.int16) << 7).view(torch.float16).float() / 128


def _quantize(values: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    blocks = values.unflatten(1, (-1, 16))
    amax = blocks.abs().amax(2)
    scales = round_e4m3(torch.where(amax == 0, 1.0, (amax / (E2M1_MAX * factor)).clamp(min=2.0**-9)))
    codes = round_e2m1((blocks / (scales.float() * factor)[..., None]).flatten(1), mx=False)
    return codes, scales.view(torch.uint8)
