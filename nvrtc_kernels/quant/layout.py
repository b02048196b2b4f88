"""The packed layout. templates/linear/weights.cu.j2 reads it; nothing stores it.

Tiles of 16 rows by 64 k are ordered [chunk of k][tile of rows], so that any run of rows is one contiguous copy per
chunk, whatever a kernel's tiling. Rows and k are padded with zeros to whole tiles. A stack's experts follow each other,
each laid out as a weight of its own. Within a tile:

- Codes come first, in planes of 512 bytes: one for FP4, two for FP8. A plane is 32 units of four words. The unit at
  8b + (g ^ 2b) holds rows 2g and 2g + 1 of the 16-wide block b. Its word u holds k = 2u, 2u + 1, 2u + 8 and 2u + 9
  of the block; FP8 has the last two in its second plane.
- A word's bits are shuffled so that a few shifts and masks turn it into pairs of 16-bit floats. The shuffle depends
  on the activations' dtype.
- Scale bytes follow, ordered [g][scale of the row][row 2g or 2g + 1].
"""

from functools import cache

import torch

from .checkpoint import Part, Shape
from .formats import TILE_K, TILE_N, Format, ceil_div

# For each pair of codes that a word decodes to: where the first code's bits lie, lowest first.
# The second code's lie 16 further round the word.
_CODE_BITS = {
    (4, torch.bfloat16): ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3)),
    (4, torch.float16): ((9, 10, 11, 15), (17, 18, 19, 23), (4, 5, 6, 0), (12, 13, 14, 8)),
    (8, torch.bfloat16): ((4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11)),
    (8, torch.float16): ((7, 8, 9, 10, 11, 12, 13, 15), (0, 1, 2, 3, 4, 5, 6, 14)),
}


def empty_tiles(shape: Shape, format: Format, device: torch.device) -> torch.Tensor:
    *experts, n, k = shape
    sizes = *experts, ceil_div(k, TILE_K), ceil_div(n, TILE_N), format.tile_bytes
    return torch.empty(sizes, dtype=torch.uint8, device=device)


def tiles_of(tiles: torch.Tensor, part: Part) -> torch.Tensor:
    return tiles[part[:-1]][..., part[-1].start // TILE_N : ceil_div(part[-1].stop, TILE_N), :]


def write_tiles(
    tiles: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor | None, format: Format, dtype: torch.dtype
) -> None:
    """Fills `tiles` from the bytes of their rows' codes and scales."""
    tiles = tiles.movedim(-3, 0)  # several experts' tiles are then those of one taller weight
    chunks, rows, count = len(tiles), tiles.shape[-2] * TILE_N, tiles.shape[1:-1].numel()
    codes = _pad(codes, rows, chunks * TILE_K * format.bits // 8)
    # [tile, g, row, chunk, block, half of k, u, byte] -> [chunk, tile, block, g, u, half of k, row, byte]
    codes = codes.view(count, 8, 2, chunks, 4, 2, 4, -1).permute(3, 0, 4, 1, 6, 5, 2, 7)
    words = _shuffle(codes.reshape(chunks, count, 32, 4, -1, 4), format.bits, dtype, inverse=False)
    planes = words[:, :, _unit_order(tiles.device)].permute(0, 1, 4, 2, 3, 5)
    tiles[..., : format.code_bytes] = planes.reshape(*tiles.shape[:-1], -1)
    if scales is not None:
        scales = _pad(scales, rows, chunks * TILE_K // format.group)
        scales = scales.view(count, 8, 2, chunks, -1).permute(3, 0, 1, 4, 2)
        tiles[..., format.code_bytes :] = scales.reshape(*tiles.shape[:-1], -1)


def read_tiles(tiles: torch.Tensor, format: Format, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of write_tiles, padding included. A format without scale bytes gives an empty second tensor."""
    rows = *tiles.shape[:-3], tiles.shape[-2] * TILE_N
    tiles = tiles.movedim(-3, 0).flatten(1, -2)
    chunks, count, _ = tiles.shape
    planes = tiles[:, :, : format.code_bytes].reshape(chunks, count, -1, 32, 4, 4)
    words = planes.permute(0, 1, 3, 4, 2, 5)[:, :, _unit_order(tiles.device)]
    codes = _shuffle(words, format.bits, dtype, inverse=True).view(chunks, count, 4, 8, 4, 2, 2, -1)
    scales = tiles[:, :, format.code_bytes :].unflatten(2, (8, -1, 2)).permute(1, 2, 4, 0, 3)
    return codes.permute(1, 3, 6, 0, 2, 5, 4, 7).reshape(*rows, -1), scales.reshape(*rows, scales.shape[3:].numel())


def _pad(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[-1], 0, rows - matrix.shape[-2])).contiguous()


@cache
def _unit_order(device: torch.device) -> torch.Tensor:
    """Its own inverse."""
    return torch.tensor([8 * block + (g ^ 2 * block) for block in range(4) for g in range(8)], device=device)


def _shuffle(words: torch.Tensor, bits: int, dtype: torch.dtype, *, inverse: bool) -> torch.Tensor:
    """Moves the bits within each word, given as its four bytes in the last dimension."""
    tables = _shuffle_tables(bits, dtype, inverse, words.device)
    moved = tables[0].index_select(0, words[..., 0].int().flatten())
    for byte in range(1, 4):
        moved |= tables[byte].index_select(0, words[..., byte].int().flatten())
    return moved.view(torch.uint8).view(words.shape)


@cache
def _shuffle_tables(bits: int, dtype: torch.dtype, inverse: bool, device: torch.device) -> torch.Tensor:
    """[4, 256]: what each value of each byte contributes to the shuffled word."""
    places = [(place + 16 * second) % 32 for pair in _CODE_BITS[bits, dtype] for second in (0, 1) for place in pair]
    if inverse:
        places = [places.index(bit) for bit in range(32)]
    words = [
        [sum((value >> bit & 1) << places[8 * byte + bit] for bit in range(8)) for value in range(256)]
        for byte in range(4)
    ]
    return torch.tensor(words, dtype=torch.int64, device="cpu").to(torch.int32).to(device)
