"""MXFP4 and MXFP8: E2M1 or E4M3 codes, and an E8M0 power of two for every 32."""

import torch
from torch import Tensor

from .codec import Checkpoint, Recoded, Rows, e8m0_values, float_slices, joined
from .minifloat import E2M1_MAX, E4M3_MAX, MinifloatCodec, nearest_e4m3, round_e2m1, round_e4m3
from .parts import Shape

# The stored exponent of a row's largest scale: bf16's largest.
_TOP = 254


class FormatCodec(MinifloatCodec):
    def parse(self, codes: Tensor, shape: Shape, weight_scale: object) -> Checkpoint:
        scale = self.scale_bytes(weight_scale, torch.float8_e8m0fnu, 0xFF, codes, shape)
        self.check_codes(codes)
        return Checkpoint(self.format, codes, scale, None)

    def scale_values(self, scales: Tensor) -> Tensor:
        return e8m0_values(scales)

    def quantize(self, dense: Tensor, row_amax: Tensor) -> Checkpoint:
        codes, scales = joined(self._quantize(values) for _, values in float_slices(dense))
        return Checkpoint(self.format, codes, scales, None)

    def _quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        blocks, narrow = values.unflatten(1, (-1, 32)), self.format.bits == 4
        ratio = blocks.abs().amax(2) / values.new_tensor(E2M1_MAX if narrow else E4M3_MAX)
        exponents = ((ratio.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)  # the next power of two
        scaled = (blocks / e8m0_values(exponents)[..., None]).flatten(1)
        return round_e2m1(scaled, mx=True) if narrow else round_e4m3(scaled).view(torch.uint8), exponents

    def recode(self, rows: Rows) -> Recoded:
        """Exponents become relative to the row's largest. All-zero blocks do not count."""
        magnitudes = rows.codes & (0x77 if self.format.bits == 4 else 0x7F)
        live = magnitudes.unflatten(-1, (rows.scales.shape[-1], -1)).amax(-1) != 0
        largest = (rows.scales * live).amax(-1)
        relative = (rows.scales.int() + _TOP - largest[..., None].int()).clamp(max=_TOP)
        return Recoded(rows.codes, (relative.to(torch.uint8),), largest)

    def restore(self, recoded: Recoded) -> Rows:
        assert recoded.exponents is not None
        scales = recoded.fields[0].int() - _TOP + recoded.exponents[..., None].int()
        return Rows(recoded.codes, scales.to(torch.uint8))

    def decode(self, recoded: Recoded) -> Tensor:
        return super().decode(recoded) * torch.exp2(recoded.fields[0].double() - _TOP).repeat_interleave(32, -1)

    def decode_for_fp8(self, recoded: Recoded) -> Tensor:
        return nearest_e4m3(self.decode(recoded), 2**-6)
