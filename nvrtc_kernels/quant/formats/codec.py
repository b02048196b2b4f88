"""What each format's module implements, and the checkpoint's tensors that it works on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import Format
from .parts import Part, Shape, parts, per_row, per_weight, row_slices, rows_of_blocks

# For each pair of codes that a word decodes to: where the first code's bits lie, lowest first. The second code's lie 16
# further round the word.
CodeBits = tuple[tuple[int, ...], ...]
Shard = tuple[Tensor, Tensor, Tensor | None]  # weight, weight_scale and global_scale
ShardWithZeroPoint = tuple[Tensor, Tensor, Tensor | None, Tensor]


class Rows(NamedTuple):
    """Some rows of a checkpoint. Their scales have a column for each block."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None


class Recoded(NamedTuple):
    """Some rows as the kernels read them. Every weight keeps its exact value."""

    codes: Tensor
    fields: tuple[Tensor, ...] = ()  # the bytes of each of the format's fields
    exponents: Tensor | None = None  # for each row, an E8M0 power of two that moved from its fields to the epilogue


@dataclass(frozen=True)
class Checkpoint:
    """A weight, or a stack of experts' weights, as checkpoints store it. A stack's tensors have the experts first."""

    format: Format
    weight: Tensor  # uint8 [N, K * bits / 8]
    weight_scale: Tensor  # as the codec's parse() left it
    global_scale: Tensor | None  # float32, in its stored shape
    zero_point: Tensor | None = None  # uint8, of weight_scale's shape

    @property
    def shape(self) -> Shape:
        return *self.weight.shape[:-1], self.weight.shape[-1] * 8 // self.format.bits

    def tensors(self) -> Shard:
        """With the dtypes that ModelOpt writes."""
        codec = codec_of(self.format)
        return self.weight.view(codec.code_dtypes[0]), codec.typed(self.weight_scale), self.global_scale

    def all_tensors(self) -> Shard | ShardWithZeroPoint:
        """tensors(), and then the zero point if there is one."""
        return self.tensors() if self.zero_point is None else (*self.tensors(), self.zero_point)

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Checkpoint":
        """Replaces each tensor that it has. `change` is given the tensor's name too."""
        changed: dict[str, Any] = {
            name: change(name, each) for name, each in vars(self).items() if torch.is_tensor(each)
        }
        return replace(self, **changed)

    def rows(self, part: Part, device: torch.device) -> Rows:
        if self.format.has_block_scales:
            scales = rows_of_blocks(self.weight_scale, self.shape, self.format.block, part)
        elif self.format.has_row_scales:
            scales = per_row(self.weight_scale, self.shape)[part][..., None]
        else:
            scales = self.weight_scale[part]
        zero_points = None if self.zero_point is None else self.zero_point[part].to(device)
        return Rows(self.weight[part].to(device), scales.to(device), zero_points)

    def dequantize(self) -> Tensor:
        """float32: code * (scale * global scale), bracketed as ModelOpt does."""
        shape, codec = self.shape, codec_of(self.format)
        dense = torch.empty(shape, dtype=torch.float32, device=self.weight.device)
        factor = None if self.global_scale is None else per_row(self.global_scale, shape)
        for part in parts(shape):
            rows = self.rows(part, dense.device)
            scales = codec.scale_values(rows.scales)
            if factor is not None:
                scales = scales * factor[part][..., None]
            dense[part] = codec.code_values(rows) * per_weight(scales, self.format.block[1], shape[-1])
        return dense


class Codec(ABC):
    """A format's arithmetic in torch. The format's module has a subclass named FormatCodec."""

    code_dtypes: tuple[torch.dtype, ...]  # that `weight` may have; a checkpoint's comes first
    has_global_scale = False  # whether its checkpoints do; any weight may be given one

    def __init__(self, format: Format) -> None:
        self.format = format

    def variant(self, name: str, shape: Shape, weight_scale: object, zero_point: object) -> Format:
        """The member of its family that a caller's tensors belong to. `name` is what the caller asked for."""
        return self.format

    @abstractmethod
    def parse(self, codes: Tensor, shape: Shape, weight_scale: object) -> Checkpoint:
        """Checks a caller's tensors, values included. The scales may show that they are of a related format."""

    def typed(self, weight_scale: Tensor) -> Tensor:
        """With a checkpoint's dtype."""
        return weight_scale

    @abstractmethod
    def code_values(self, rows: Rows) -> Tensor:
        """In float32, before any scale."""

    def scale_values(self, scales: Tensor) -> Tensor:
        return scales.float()

    @abstractmethod
    def quantize(self, dense: Tensor, row_amax: Tensor) -> Checkpoint:
        """For a finite [N, K] weight. `row_amax` is each row's largest size, or as a scalar that of all the rows."""

    @abstractmethod
    def code_bits(self, dtype: torch.dtype) -> CodeBits:
        """Where the decoder for these activations wants the bits of four-bit codes."""

    def recode(self, rows: Rows) -> Recoded:
        return Recoded(rows.codes)

    def restore(self, recoded: Recoded) -> Rows:
        """The inverse of recode(), for a format with fields."""
        raise NotImplementedError

    def decode(self, recoded: Recoded) -> Tensor:
        """In float64: the weights that a kernel's decoder gives, before the scales that lie outside the fields."""
        return self.code_values(Rows(recoded.codes, recoded.codes)).double()

    def decode_for_fp8(self, recoded: Recoded) -> Tensor:
        """The same for the decoder of FP8 activations, which may round."""
        return self.decode(recoded)


@cache
def codec_of(format: Format) -> Codec:
    codec: Codec = import_module(f".{format.module}", __package__).FormatCodec(format)
    return codec


def float_slices(dense: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The rows of a dense weight in float32, a few at a time."""
    return ((rows, dense[rows].float().contiguous()) for rows in row_slices(*dense.shape))


def joined(slices: Iterator[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat(tensors) for tensors in zip(*slices, strict=True)]


def scale_for(amax: Tensor, largest_code: float) -> Tensor:
    """All zeros get the scale 1, since 0 would make NaN of them."""
    # On a GPU, dividing by a Python number multiplies by its reciprocal, which can round differently.
    return torch.where(amax == 0, 1.0, (amax / amax.new_tensor(largest_code)).clamp(min=torch.finfo(amax.dtype).tiny))


def nibbles(codes: Tensor) -> Tensor:
    """A byte for each four-bit code."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def e8m0_values(exponents: Tensor) -> Tensor:
    """2^(byte - 127) in float32. Byte 0 is a subnormal."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)
