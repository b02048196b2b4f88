"""Block scales in the 128 x 4 layout of FlashInfer and of Blackwell's MMAs.

An atom is 128 rows by 4 columns, in 512 bytes that are ordered [row % 32][row / 32][column]. The atoms of the same
rows lie together, and the matrix is padded to whole atoms.
"""

import torch

from .formats import ATOM_ROWS, swizzled_shape


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """uint8 [rows, columns] -> the swizzled bytes in their padded shape. The padding is zeros."""
    rows, columns = swizzled_shape(*scales.shape)
    padded = torch.nn.functional.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.reshape(rows // ATOM_ROWS, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns)


def unswizzle(swizzled: torch.Tensor, rows: slice, columns: int) -> torch.Tensor:
    """Some rows of the scales, from flat swizzled bytes. They start on an atom's border."""
    height, width = swizzled_shape(rows.stop - rows.start, columns)
    atoms = swizzled[rows.start * width :][: height * width].view(height // ATOM_ROWS, width // 4, 32, 4, 4)
    return atoms.transpose(1, 3).reshape(height, width)[: rows.stop - rows.start, :columns]
