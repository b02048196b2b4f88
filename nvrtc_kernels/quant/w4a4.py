"""The packed layout for NVFP4 activations, which mm_fp4's kernels read.

The swizzled block scales come first. The rows of codes follow as a checkpoint has them, each padded to 16 bytes.
"""

import math

import torch
from torch import Tensor

from .formats import Format, padded_row_bytes, swizzled_shape
from .formats.codec import Checkpoint
from .formats.nvfp4 import move_signs
from .formats.parts import Shape, row_slices
from .storage import Factors, Storage
from .swizzle import swizzle, unswizzle


class SwizzledRows(Storage):
    @staticmethod
    def sizes(format: Format, shape: Shape) -> tuple[Shape, Shape]:
        n, k = shape
        return (math.prod(swizzled_shape(n, k // 16)) + n * padded_row_bytes(k),), (n + 1,)

    def write(self, stored: Checkpoint) -> Factors:
        n, k = self.shape
        for rows in row_slices(n, k):
            given = stored.rows((rows,), self.tiles.device)
            codes, scales = move_signs(given.codes, given.scales)  # Blackwell's MMA takes unsigned scales
            atoms = swizzle(scales)
            codes_of(self.tiles, n, k)[rows] = codes
            self.tiles[rows.start * atoms.shape[1] :][: atoms.numel()] = atoms.flatten()
        self.row_scales[:] = 1
        return {}

    def read(self, factors: Factors) -> Checkpoint:
        n, k = self.shape
        views = codes_of(self.tiles, n, k), unswizzle(self.tiles, slice(0, n), k // 16)
        codes, scales = (view.clone(memory_format=torch.contiguous_format) for view in views)
        return Checkpoint(self.format, codes, scales, None)


def codes_offset(packed: Tensor, n: int, k: int) -> int:
    return packed.numel() - n * padded_row_bytes(k)


def codes_of(packed: Tensor, n: int, k: int) -> Tensor:
    return packed[codes_offset(packed, n, k) :].view(n, -1)[:, : k // 2]
