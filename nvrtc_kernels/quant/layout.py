"""The packed layout for 16-bit and FP8 activations, which templates/gemm/weights.cu.j2 reads.

Tiles of 16 rows by one k-block of 64 are ordered [k-block][tile of rows], so that any range of rows is one contiguous
copy per k-block, whatever a kernel's tiling. Rows and k are padded with zeros to whole tiles. A stack's experts follow
each other, each laid out as a weight of its own. Within a tile:

- Codes come first, in planes of 512 bytes. A plane is 32 pieces of four words. The piece at 4g + (b ^ g / 2) holds 16
  values of k, in two halves of 8, and its word u holds values 2u and 2u + 1 of each half. Piece b usually starts at
  k = 16b. With two promotions to a k-block, its halves start at 8b and at 32 + 8b.
- Eight-bit codes are plain bytes, as an FP8 MMA reads them. Row 2g lies in the first plane, and row 2g + 1 in the next.
  A word's even bytes are from the first half.
- Four-bit codes have both rows in one plane. A word's bits are shuffled so that a few shifts and masks turn it into
  pairs of 16-bit floats. The format's codec gives the shuffle, which may depend on the activations' dtype.
- The format's fields follow, one after the other, each ordered [g][group of the row][row 2g or 2g + 1].

Fields that several k-blocks share lie after the rows' scales instead, from the next 16 bytes on, and are ordered
[group][tile of rows]. Block scales lie straight after the rows' scales. The last four words are kept for the
activations' calibrated scale, which is the very last, or 0 if there is none.

In a gated weight, the gate's rows and up's take turns. Only its block scales keep the checkpoint's order.
"""

from functools import cache

import torch
from torch import Tensor

from .formats import TILE_K, TILE_N, Format, ceil_div
from .formats.codec import Checkpoint, CodeBits, Recoded, codec_of, e8m0_values
from .formats.parts import Part, Shape, block_grid, parts, per_row, per_weight, rows_of_blocks
from .storage import Factors, Storage

_INPUT_SCALE_WORDS = 4  # which keep the next expert's scales aligned
_ORDER = {4: (3, 0, 1, 4, 6, 5, 2, 7), 8: (3, 0, 2, 1, 4, 6, 7, 5)}  # of the dimensions in _write_codes, by bits


class Tiles(Storage):
    @staticmethod
    def sizes(format: Format, shape: Shape) -> tuple[Shape, Shape]:
        *experts, n, k = shape
        k_blocks, tiles, words = ceil_div(k, TILE_K), ceil_div(n, TILE_N), n
        if format.has_block_scales:
            rows, columns = block_grid(n, k, format.block)
            words += rows * columns
        elif shared_bytes := format.stage_bytes - format.tile_bytes:
            words = ceil_div(n, 4) * 4 + ceil_div(k_blocks, format.k_blocks_per_scale) * tiles * shared_bytes // 4
        return (*experts, k_blocks, tiles, format.tile_bytes), (*experts, words + _INPUT_SCALE_WORDS)

    def write(self, stored: Checkpoint) -> Factors:
        format, codec, device = self.format, codec_of(self.format), self.tiles.device
        # Scales that go into the fields leave only their dtype behind.
        factors = {"weight_scale": stored.weight_scale.new_empty(0) if format.group else stored.weight_scale}
        self.row_scales[:] = per_row(stored.weight_scale, self.shape) if format.has_row_scales else 1
        if format.has_block_scales:
            self._block_scales()[:] = stored.weight_scale.reshape(*self.shape[:-2], -1)
        for part in parts(self.shape):
            recoded = codec.recode(stored.rows(part, device))
            _write_codes(self._codes(part), recoded.codes, format, self.dtype)
            for place, field, width in zip(self._fields(part), recoded.fields, format.fields, strict=True):
                _write_field(place, field, width)
            if recoded.exponents is not None:
                factors.setdefault("exponents", self.tiles.new_empty(self.shape[:-1]))[part] = recoded.exponents
                self.row_scales[part] = e8m0_values(recoded.exponents)
        return factors

    def read(self, factors: Factors) -> Checkpoint:
        format, codec, (*rows, k) = self.format, codec_of(self.format), self.shape
        weight, scale = self.tiles.new_empty(*rows, k * format.bits // 8), factors["weight_scale"]
        if format.group:
            scale = scale.new_empty(*rows, k // format.group)
        zero_point = torch.empty_like(scale, dtype=torch.uint8) if format.has_zero_point else None
        for part in parts(self.shape):
            recoded = self._recoded(part)
            weight[part] = recoded.codes
            if format.fields:
                exponents = factors["exponents"][part] if "exponents" in factors else None
                restored = codec.restore(recoded._replace(exponents=exponents))
                if format.group:
                    scale[part] = restored.scales
                if zero_point is not None and restored.zero_points is not None:
                    zero_point[part] = restored.zero_points
        return Checkpoint(format, weight, scale, None, zero_point)

    def decode(self, part: Part, for_fp8: bool = False) -> Tensor:
        """In float64: a part's weights as a kernel sums them, before its epilogue."""
        codec = codec_of(self.format)
        weights = (codec.decode_for_fp8 if for_fp8 else codec.decode)(self._recoded(part))
        if self.format.has_block_scales:
            weights *= per_weight(self._blocks_of_rows(part), self.format.block[1], self.shape[-1])
        return weights

    def _blocks_of_rows(self, part: Part) -> Tensor:
        return rows_of_blocks(self._block_scales(), self.shape, self.format.block, part)

    def _block_scales(self) -> Tensor:
        return self.scales[..., self.shape[-2] : -_INPUT_SCALE_WORDS]

    def _recoded(self, part: Part) -> Recoded:
        format, height, k = self.format, part[-1].stop - part[-1].start, self.shape[-1]
        codes = _read_codes(self._codes(part), format, self.dtype)[..., :height, : k * format.bits // 8]
        fields = (
            _read_field(place, width)[..., :height, : k // (format.group or k) * width]
            for place, width in zip(self._fields(part), format.fields, strict=True)
        )
        return Recoded(codes, tuple(fields))

    def _codes(self, part: Part) -> Tensor:
        return _tiles_of(self.tiles, part)[..., : self.format.code_bytes]

    def _fields(self, part: Part) -> tuple[Tensor, ...]:
        """For each field, its bytes as [k-block or group][tile][byte]."""
        format = self.format
        if not format.fields:
            return ()
        if format.k_blocks_per_scale == 1:
            every = self.tiles[..., format.code_bytes :]
        else:
            shared = self.scales[..., ceil_div(self.shape[-2], 4) * 4 : -_INPUT_SCALE_WORDS].view(torch.uint8)
            every = torch.unflatten(shared, -1, (-1, self.tiles.shape[-2], format.scale_bytes))
        sizes = [TILE_N * format.groups_per_tile * width for width in format.fields]
        return torch.split(_tiles_of(every, part), sizes, -1)


class GatedTiles(Tiles):
    def write(self, stored: Checkpoint) -> Factors:
        return super().write(self._reordered(stored, (2, self.shape[0] // 2)))

    def read(self, factors: Factors) -> Checkpoint:
        return self._reordered(super().read(factors), (self.shape[0] // 2, 2))

    def scale_rows(self, factors: Tensor) -> None:
        self.row_scales.view(-1, 2).mul_(factors.reshape(2, -1).T)

    def _blocks_of_rows(self, part: Part) -> Tensor:
        every = super()._blocks_of_rows((slice(0, self.shape[0]),))
        return torch.stack(every.chunk(2), 1).flatten(0, 1)[part]

    def _reordered(self, stored: Checkpoint, rows: tuple[int, int]) -> Checkpoint:
        """Views the rows as a matrix of that shape, and transposes it."""
        kept = ("global_scale", "weight_scale") if self.format.has_block_scales else ("global_scale",)

        def reordered(name: str, tensor: Tensor) -> Tensor:
            is_kept = name in kept or tensor.numel() == 1
            return tensor if is_kept else tensor.reshape(*rows, -1).transpose(0, 1).reshape(tensor.shape)

        return stored.map(reordered)


def _tiles_of(tiles: Tensor, part: Part) -> Tensor:
    return tiles[part[:-1]][..., part[-1].start // TILE_N : ceil_div(part[-1].stop, TILE_N), :]


def _write_codes(tiles: Tensor, codes: Tensor, format: Format, dtype: torch.dtype) -> None:
    tiles = tiles.movedim(-3, 0)  # several experts' tiles are then those of one taller weight
    k_blocks, count = len(tiles), tiles.shape[1:-1].numel()
    codes = _pad(codes, tiles.shape[-2] * TILE_N, k_blocks * TILE_K * format.bits // 8)
    if _has_halves_apart(format):
        codes = codes.view(count, 8, 2, k_blocks, 2, 4, 4, -1).transpose(4, 5)
    else:
        codes = codes.view(count, 8, 2, k_blocks, 4, 2, 4, -1)
    # [tile, g, row, k-block, piece, half, u, byte] -> [k-block, tile, plane, piece of the plane, word, byte]
    words = codes.permute(_ORDER[format.bits]).reshape(k_blocks, count, -1, 32, 4, 4)
    if format.bits == 4:
        words = _shuffle(words, codec_of(format).code_bits(dtype), inverse=False)
    tiles[:] = words[:, :, :, _piece_order(tiles.device)].reshape(tiles.shape)


def _read_codes(tiles: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """The inverse of _write_codes, padding included."""
    rows = *tiles.shape[:-3], tiles.shape[-2] * TILE_N
    tiles = tiles.movedim(-3, 0).flatten(1, -2)
    k_blocks, count, _ = tiles.shape
    words = tiles.reshape(k_blocks, count, -1, 32, 4, 4)[:, :, :, _piece_order(tiles.device)]
    if format.bits == 4:
        words = _shuffle(words, codec_of(format).code_bits(dtype), inverse=True)
    order, sizes = _ORDER[format.bits], (count, 8, 2, k_blocks, 4, 2, 4, format.bits // 4)
    codes = words.reshape([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(8)])
    return (codes.transpose(4, 5) if _has_halves_apart(format) else codes).reshape(*rows, -1)


def _has_halves_apart(format: Format) -> bool:
    return format.promotion_k == TILE_K // 2


def _write_field(tiles: Tensor, field: Tensor, width: int) -> None:
    tiles = tiles.movedim(-3, 0)
    field = _pad(field, tiles.shape[-2] * TILE_N, len(tiles) * tiles.shape[-1] // TILE_N)
    # [tile, g, row, k-block, group, byte] -> [k-block, tile, g, group, row, byte]
    field = field.view(tiles.shape[1:-1].numel(), 8, 2, len(tiles), -1, width).permute(3, 0, 1, 4, 2, 5)
    tiles[:] = field.reshape(tiles.shape)


def _read_field(tiles: Tensor, width: int) -> Tensor:
    """The inverse of _write_field, padding included."""
    field = torch.unflatten(tiles.movedim(-3, 0).flatten(1, -2), 2, (8, -1, 2, width)).permute(1, 2, 4, 0, 3, 5)
    return field.reshape(*tiles.shape[:-3], tiles.shape[-2] * TILE_N, -1)


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[-1], 0, rows - matrix.shape[-2])).contiguous()


def _piece_order(device: torch.device) -> Tensor:
    """Its own inverse."""
    places = torch.arange(32, device=device)
    return places ^ places // 8


def _shuffle(words: Tensor, code_bits: CodeBits, *, inverse: bool) -> Tensor:
    """Moves the bits within each word, given as its four bytes in the last dimension."""
    tables = _shuffle_tables(code_bits, inverse).to(words.device)
    moved = tables[0].index_select(0, words[..., 0].int().flatten())
    for byte in range(1, 4):
        moved |= tables[byte].index_select(0, words[..., byte].int().flatten())
    return moved.view(torch.uint8).view(words.shape)


@cache
def _shuffle_tables(code_bits: CodeBits, inverse: bool) -> Tensor:
    """[4, 256]: what each value of each byte contributes to the shuffled word.

    It is kept on the CPU, because an engine may discard all that was allocated on the GPU while it loaded a model.
    """
    places = [(place + 16 * second) % 32 for pair in code_bits for second in (0, 1) for place in pair]
    if inverse:
        places = [places.index(bit) for bit in range(32)]
    words = [
        [sum((value >> bit & 1) << places[8 * byte + bit] for bit in range(8)) for value in range(256)]
        for byte in range(4)
    ]
    return torch.tensor(words, dtype=torch.int64, device="cpu").to(torch.int32)
