"""Scale bytes as the kernels want them, and back. Every weight keeps its exact value."""

import torch

from .formats import Format

# The stored exponent of an MX row's largest scale: bf16's largest.
_MX_TOP = 254


def move_signs(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """NVFP4 codes and scales of the same value, with no negative scale."""
    return (codes.unflatten(-1, (-1, 8)) ^ ((scales >> 7) * 0x88)[..., None]).flatten(-2), scales & 0x7F


def recode_nvfp4(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 -> E5M3, the top bits of the fp16 value scale * 2^7, in which subnormal scales are normal.

    That leaves no bit for a sign and, in bf16, no zero. So both move into the block's codes.
    """
    codes, magnitudes = move_signs(codes, scales)
    blocks = codes.unflatten(-1, (-1, 8)) * (magnitudes != 0)[..., None]
    widened = (magnitudes.view(torch.float8_e4m3fn).float() * 128).half()
    return blocks.flatten(-2), (widened.view(torch.int16) >> 7).to(torch.uint8)


def restore_nvfp4(scales: torch.Tensor) -> torch.Tensor:
    return _e5m3_values(scales).to(torch.float8_e4m3fn).view(torch.uint8)


def _e5m3_values(scales: torch.Tensor) -> torch.Tensor:
    return (scales.to(torch.int16) << 7).view(torch.float16).float() / 128


def recode_mx(codes: torch.Tensor, scales: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """E8M0 -> exponents relative to the row's largest, and that largest. All-zero blocks do not count."""
    magnitudes = codes & (0x77 if bits == 4 else 0x7F)
    live = magnitudes.unflatten(-1, (scales.shape[-1], -1)).amax(-1) != 0
    largest = (scales * live).amax(-1)
    return (scales.int() + _MX_TOP - largest[..., None].int()).clamp(max=_MX_TOP).to(torch.uint8), largest


def restore_mx(scales: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    return (scales.int() - _MX_TOP + largest[..., None].int()).to(torch.uint8)


def recoded_values(scales: torch.Tensor, format: Format) -> torch.Tensor:
    """What recoded scale bytes multiply by, before the row's own multiplier."""
    return _e5m3_values(scales) if format.name == "nvfp4" else torch.exp2(scales.double() - _MX_TOP)
