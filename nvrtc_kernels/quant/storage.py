"""What a packed layout implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from .formats import Format
from .formats.codec import Checkpoint
from .formats.parts import Shape

Factors = dict[str, Tensor]  # small tensors that the kernels do not read, but that give the checkpoint back exactly


@dataclass(frozen=True)
class Storage(ABC):
    """A view of a packed weight's two tensors. Nothing stores a layout, so any of them may change."""

    format: Format
    shape: Shape
    dtype: torch.dtype  # of the activations
    tiles: Tensor  # uint8
    scales: Tensor  # float32. For each expert, the epilogue's multiplier of each row comes first.

    @staticmethod
    @abstractmethod
    def sizes(format: Format, shape: Shape) -> tuple[Shape, Shape]:
        """The shapes of `tiles` and `scales`, which start as zeros."""

    @property
    def row_scales(self) -> Tensor:
        return self.scales[..., : self.shape[-2]]

    def scale_rows(self, factors: Tensor) -> None:
        """By one factor for each of the checkpoint's rows."""
        self.row_scales.mul_(factors)

    @abstractmethod
    def write(self, stored: Checkpoint) -> Factors:
        """Takes everything but the global scale."""

    @abstractmethod
    def read(self, factors: Factors) -> Checkpoint:
        """The inverse of write(), in tensors of its own."""
