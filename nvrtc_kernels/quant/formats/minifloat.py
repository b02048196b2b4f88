"""What the formats with E2M1 and E4M3 codes share. Their recipes are ModelOpt's, by max calibration."""

import torch
from torch import Tensor

from . import Format
from .checks import as_bytes, first_place, spelled
from .codec import CodeBits, Codec, Rows, nibbles
from .parts import Shape

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_NAN = 0x7F

# templates/gemm/formats/minifloat.cu.j2 has the diagrams.
_CODE_BITS = {
    torch.bfloat16: ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3)),
    torch.float16: ((9, 10, 11, 15), (17, 18, 19, 23), (4, 5, 6, 0), (12, 13, 14, 8)),
}


class MinifloatCodec(Codec):
    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self.code_dtypes = (torch.uint8, torch.float4_e2m1fn_x2) if format.bits == 4 else (torch.float8_e4m3fn,)

    def code_values(self, rows: Rows) -> Tensor:
        return e2m1_values(rows.codes) if self.format.bits == 4 else rows.codes.view(torch.float8_e4m3fn).float()

    def code_bits(self, dtype: torch.dtype) -> CodeBits:
        return _CODE_BITS[dtype]

    def check_codes(self, codes: Tensor) -> None:
        if self.format.bits == 8:
            _refuse_nan("weight", codes, E4M3_NAN)

    def scale_bytes(self, given: object, dtype: torch.dtype, nan_bits: int, codes: Tensor, shape: Shape) -> Tensor:
        """Checks a byte for each group, of this 8-bit float type."""
        format = self.format
        scale = as_bytes("weight_scale", given, (dtype, torch.uint8), format).to(codes.device)
        if list(scale.shape) != (wanted := [*shape[:-1], shape[-1] // format.group]):
            raise ValueError(
                f"weight_scale must have shape {wanted} for a {spelled(shape)} {format.name} weight "
                f"(row-major, not swizzled), not {list(scale.shape)}"
            )
        _refuse_nan("weight_scale", scale, nan_bits)
        return scale


def _refuse_nan(name: str, stored: Tensor, nan_bits: int) -> None:
    """The kernels' decoding has no NaN: it would read one as a large number."""
    if place := first_place(stored, lambda part: part & nan_bits == nan_bits):
        raise ValueError(f"{name} holds NaN at {place}")


def e2m1_values(codes: Tensor) -> Tensor:
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=codes.device)
    return values[nibbles(codes).int()]


def round_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def nearest_e4m3(values: Tensor, unit: float) -> Tensor:
    """In float64: the nearest E4M3 multiple of `unit`, which is a power of two."""
    return round_e4m3(values.float() / unit).double() * unit


def round_e2m1(values: Tensor, *, mx: bool) -> Tensor:
    """Two codes per byte, saturating. As in ModelOpt, ties go to even; for MX, down, and 0 becomes -0."""
    magnitudes = values.abs()
    codes = (values <= 0 if mx else values < 0).to(torch.uint8) * 8
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += magnitudes >= midpoint if below % 2 and not mx else magnitudes > midpoint
    return codes[:, 0::2] | codes[:, 1::2] << 4
