"""An integer layer's tensors, as its dialect stores them -> what pack_weight takes.

| Dialect            | Codes in 32-bit words            | Zero points                      | Scales   |
| AWQ                | [K, N/8], in the order below     | [K/G, N/8], likewise             | [K/G, N] |
| GPTQ               | [K * bits/32, N]                 | [K/G, N * bits/32]; v1 one less  | [K/G, N] |
| compressed-tensors | [N, K * bits/32], or signed bytes| [N * bits/32, K/G], or the same  | [N, K/G] |
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..quant.formats import Format
from ..quant.formats.codec import nibbles
from .algorithms import AWQ, GPTQ_V1, TRANSPOSED

LEAVES = ("qweight", "qzeros", "scales", "g_idx", "weight_zero_point", "weight_shape")  # that only integers have
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight rows


def unpack(
    tensors: Mapping[str, Tensor], dialect: str, format: Format, n: int, k: int
) -> tuple[Tensor, Tensor, None, Tensor | None]:
    """The codes' and the scales' shapes are already checked."""
    bits, groups, middle = format.bits, k // (format.group or k), 1 << format.bits - 1
    if dialect in TRANSPOSED:
        codes = _awq_rows(tensors["qweight"]) if dialect == AWQ else _fields(tensors["qweight"].T, bits)
        scales, zeros = tensors["scales"].T, _checked(tensors, "qzeros", [groups, n * bits // 32])
        zeros = _awq_rows(zeros) if dialect == AWQ else _fields(zeros, bits).T
        if dialect == GPTQ_V1:
            zeros = zeros + 1 & 2**bits - 1
        if dialect != AWQ:
            _refuse_act_order(tensors.get("g_idx"), k, groups)
            if not format.has_zero_point and (zeros == zeros.flatten()[0]).all():
                zeros = torch.full_like(zeros, middle)  # symmetric files often name the wrong version
    else:
        stored = tensors["weight"] if "weight" in tensors else tensors["weight_packed"]
        codes = _unsigned(stored, bits, "weight") if stored.dtype == torch.int8 else _fields(stored, bits)
        scales, zeros = tensors["weight_scale"], codes.new_full((n, groups), middle)
        scales = scales.reshape(1, 1).expand(n, 1) if scales.numel() == 1 else scales
        if format.has_zero_point or "weight_zero_point" in tensors:
            zeros = _compressed_zeros(tensors, bits, n, groups)
    if not format.has_zero_point and (zeros != middle).any():
        raise ValueError(f"the config says that it is symmetric, but it has zero points other than {middle}")
    codes = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    return codes.contiguous(), scales.contiguous(), None, zeros.contiguous() if format.has_zero_point else None


def _fields(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, each word's lowest first."""
    as_bytes = words.flatten().view(torch.uint8).view(len(words), -1)
    return nibbles(as_bytes) if bits == 4 else as_bytes


def _awq_rows(words: Tensor) -> Tensor:
    return torch.unflatten(_fields(words, 4), 1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T


def _unsigned(signed: Tensor, bits: int, name: str) -> Tensor:
    codes = signed.view(torch.uint8) + (1 << bits - 1)
    if bits < 8 and (codes >> bits).any():
        raise ValueError(f"its {name} holds values that do not fit {bits} bits")
    return codes


def _compressed_zeros(tensors: Mapping[str, Tensor], bits: int, n: int, groups: int) -> Tensor:
    given = tensors.get("weight_zero_point")
    if given is None or given.dtype != torch.int8:
        return _fields(_checked(tensors, "weight_zero_point", [-(-n * bits // 32), groups]).T, bits).T[:n]
    if list(given.shape) not in ([], [1], [1, 1], [n, groups]):
        raise ValueError(f"its weight_zero_point must have shape {[n, groups]}, not {list(given.shape)}")
    return _unsigned(given, bits, "weight_zero_point").expand(n, groups)


def _checked(tensors: Mapping[str, Tensor], name: str, shape: list[int]) -> Tensor:
    if (words := tensors.get(name)) is None:
        raise ValueError(f"its {name} is missing")
    if (words.dtype, list(words.shape)) != (torch.int32, shape):
        raise ValueError(f"its {name} must be int32 of shape {shape}, not {words.dtype} of shape {list(words.shape)}")
    return words


def _refuse_act_order(g_idx: Tensor | None, k: int, groups: int) -> None:
    if g_idx is not None and not torch.equal(g_idx.long(), torch.arange(k) // (k // groups)):
        raise ValueError("its g_idx does not list the groups in order, and GPTQ's act-order is not supported")
