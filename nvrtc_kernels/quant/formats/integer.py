"""INT4 and INT8: (code - zero point) * scale, with unsigned codes, as AWQ, GPTQ and compressed-tensors define them.

A group's scale is packed as fp16 if that holds it exactly, and otherwise as fp32. Each row's scales are first
multiplied by the power of two that brings the largest to the top of fp16's range, so bf16 scales fit too.
"""

import torch
from torch import Tensor

from . import FORMATS, Format
from .checks import as_floats, first_place, spelled
from .codec import Checkpoint, CodeBits, Codec, Recoded, Rows, e8m0_values, float_slices, joined, nibbles, scale_for
from .minifloat import nearest_e4m3
from .parts import Shape, per_weight

_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class FormatCodec(Codec):
    code_dtypes = (torch.uint8,)

    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self._field_dtype = torch.float32 if _has_fp32_scales(format) else torch.float16

    def variant(self, name: str, shape: Shape, weight_scale: object, zero_point: object) -> Format:
        """What the name spells out must hold. The tensors decide the rest."""
        if not isinstance(weight_scale, Tensor):
            raise TypeError(f"weight_scale must be a tensor, not {type(weight_scale).__name__}")
        asked, k, is_bare = self.format, shape[-1], name == self.format.family
        groups = [32, 64, 128, k] if is_bare else [asked.group or k]
        shapes = {(*shape[:-1], k // group): group for group in groups if group and k % group == 0}
        if not shapes:
            return asked  # the check of its shape names the cause
        if weight_scale.shape not in shapes:
            wanted = " or ".join(f"{list(each)} (groups of {group})" for each, group in shapes.items())
            raise ValueError(
                f"weight_scale of a {spelled(shape)} {name} weight must have shape {wanted}, "
                f"not {list(weight_scale.shape)}"
            )
        has_zero_point = asked.has_zero_point or zero_point is not None
        wide = weight_scale.element_size() > 2 if is_bare else _has_fp32_scales(asked)
        group = shapes[weight_scale.shape]
        return self._relative(0 if group == k else group, has_zero_point, wide)

    def _relative(self, group: int, has_zero_point: bool, wide: bool) -> Format:
        return next(
            format
            for format in FORMATS.values()
            if (format.family, format.group, format.has_zero_point) == (self.format.family, group, has_zero_point)
            and _has_fp32_scales(format) == (wide and group > 0)
        )

    def parse(self, codes: Tensor, shape: Shape, weight_scale: object) -> Checkpoint:
        given, format = getattr(weight_scale, "dtype", None), self.format
        scale = as_floats(
            "weight_scale", weight_scale, codes.device, given if given in _SCALE_DTYPES else torch.float32
        )
        if format.group and (place := first_place(scale, self._is_lost)):
            if _has_fp32_scales(format):
                raise ValueError(f"weight_scale at {place} is too far below its row's largest for fp32 to hold both")
            return FormatCodec(self._relative(format.group, format.has_zero_point, True)).parse(codes, shape, scale)
        return Checkpoint(format, codes, scale, None)

    def _is_lost(self, scales: Tensor) -> Tensor:
        return _restored(*self._normalized(scales)) != scales

    def _normalized(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The fields' values, and each row's E8M0 power of two. Rounding an fp32 field to fp16 must not overflow."""
        top = 15 if self._field_dtype == torch.float16 else 14
        exponents = ((scales.float().abs().amax(-1).view(torch.int32) >> 23) - top).clamp(min=1).to(torch.uint8)
        return (scales.float() / e8m0_values(exponents)[..., None]).to(self._field_dtype).contiguous(), exponents

    def code_values(self, rows: Rows) -> Tensor:
        codes = (nibbles(rows.codes) if self.format.bits == 4 else rows.codes).float()
        if rows.zero_points is None:
            return codes.sub_(1 << self.format.bits - 1)
        return codes.sub_(per_weight(rows.zero_points, self.format.group, codes.shape[-1]))

    def quantize(self, dense: Tensor, row_amax: Tensor) -> Checkpoint:
        """Rounds to the nearest code, with compressed-tensors' ranges."""
        dtype = dense.dtype if dense.dtype in _SCALE_DTYPES[:2] else torch.bfloat16
        dtype = torch.float32 if _has_fp32_scales(self.format) else dtype
        codes, scales, zero_points = joined(self._quantize(values, dtype) for _, values in float_slices(dense))
        return Checkpoint(self.format, codes, scales, None, zero_points if self.format.has_zero_point else None)

    def _quantize(self, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        format, largest = self.format, (1 << self.format.bits) - 1
        groups = values.unflatten(1, (-1, format.group or values.shape[1]))
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        half_range = high / 2 - low / 2 if format.has_zero_point else torch.maximum(high, -low)
        limits = torch.finfo(dtype)
        scales = scale_for(half_range, largest / 2).clamp(min=limits.tiny * limits.eps).to(dtype)
        # A group of zeros gets its row's largest scale, so that it does not widen the range of the row's scales.
        others = (scales * (half_range != 0)).amax(1, keepdim=True)
        scales = torch.where((half_range == 0) & (others != 0), others, scales)
        steps = scales.float()
        zero_points = torch.full_like(steps, (largest + 1) // 2)
        if format.has_zero_point:
            zero_points = (-low / steps).round().clamp(0, largest)
        codes = ((groups / steps[..., None]).round() + zero_points[..., None]).clamp(0, largest).flatten(1).byte()
        return codes[:, 0::2] | codes[:, 1::2] << 4 if format.bits == 4 else codes, scales, zero_points.byte()

    def code_bits(self, dtype: torch.dtype) -> CodeBits:
        return tuple(tuple(range(first, first + 4)) for first in range(0, 16, 4))

    def recode(self, rows: Rows) -> Recoded:
        zero_points = () if rows.zero_points is None else (rows.zero_points,)
        if not self.format.group:
            return Recoded(rows.codes, zero_points)
        scales, exponents = self._normalized(rows.scales)
        return Recoded(
            rows.codes, (scales.flatten().view(torch.uint8).view(*scales.shape[:-1], -1), *zero_points), exponents
        )

    def _rows(self, recoded: Recoded) -> Rows:
        """With the fields' own scales."""
        scales = torch.ones(1, device=recoded.codes.device)
        if self.format.group:
            field = recoded.fields[0]
            scales = field.flatten().clone().view(self._field_dtype).view(*field.shape[:-1], -1)
        return Rows(recoded.codes, scales, recoded.fields[-1] if self.format.has_zero_point else None)

    def restore(self, recoded: Recoded) -> Rows:
        rows = self._rows(recoded)
        return rows if recoded.exponents is None else rows._replace(scales=_restored(rows.scales, recoded.exponents))

    def decode(self, recoded: Recoded) -> Tensor:
        rows = self._rows(recoded)
        values = self.code_values(rows).double()
        return values * per_weight(rows.scales, self.format.group, values.shape[-1])

    def decode_for_fp8(self, recoded: Recoded) -> Tensor:
        if self.format.fp8_promotion_k or not self.format.group:
            return self.decode(recoded)
        rows = self._rows(recoded)
        values = self.code_values(rows).half()
        scaled = values * per_weight(rows.scales.half() * 2**-20, self.format.group, values.shape[-1])
        return nearest_e4m3(scaled.float() * (2**20 - 1), 2**12)  # ties go towards zero


def _has_fp32_scales(format: Format) -> bool:
    return format.fields[:1] == (4,)


def _restored(scales: Tensor, exponents: Tensor) -> Tensor:
    return scales.float() * e8m0_values(exponents)[..., None]
