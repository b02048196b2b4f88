"""The registry of weight formats, and the limits of a weight's shape. Imports no torch, so plans can use it.

A format is an entry of FORMATS, a module of this package with its codec, and a decoder in templates/gemm/formats.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd

# Weights are packed in tiles of TILE_N rows by TILE_K columns; layout.py describes a tile's bytes.
TILE_N = 16
TILE_K = 64
FP8_BLOCK = 128
FP8_BLOCKS = (FP8_BLOCK, 64, 32)  # the sides that a block of FP8 weights may have
ATOM_ROWS = 128  # of swizzled scales
DTYPES = ("bf16", "fp16")
MAX_DIM = 2**24  # the largest N and K
MAX_EXPERTS = 4096
WHOLE_ROW = 0  # as the width of a block


@dataclass(frozen=True)
class Format:
    """What plans and kernels know about a format.

    A scale is applied in one of three places. The epilogue applies one per row. Promotion applies one to the partial
    accumulators of `promotion_k` values of k. Otherwise the decoder multiplies each weight by it.
    """

    name: str
    bits: int  # per weight
    module: str  # the name of its codec's module here, and of its decoder's template
    block: tuple[int, int]  # the rows and columns that share a scale
    fields: tuple[int, ...] = ()  # the bytes of each value that a block of one row has beside its codes
    promotion_k: int = 0  # in the skinny kernels
    wide_promotion_k: int = 0  # in the others
    takes_fp8: bool = False  # whether it has a decoder for FP8 activations
    fp8_promotion_k: int = 0  # in the kernels for those
    registers: int = 0  # that its decoder needs, beyond those of the simplest one
    tile_registers: int = 0  # and further ones for each of a warp's tiles, in the portable skinny kernels
    fp16_registers: int = 0  # and further ones for fp16 activations, in the experts' skinny kernel
    has_zero_point: bool = False  # one for each scale, in the last field
    family: str = ""  # the name that it shares with variants, which a weight's tensors tell apart
    whole_row: str = ""  # its variant with one scale for each row
    with_zero_point: str = ""  # its variant that has them

    @property
    def has_block_scales(self) -> bool:
        """Whether several rows share a scale. Those lie in fp32 after the rows' own."""
        return self.block[0] > 1

    @property
    def has_row_scales(self) -> bool:
        return self.block[1] == WHOLE_ROW

    @property
    def group(self) -> int:
        """The weights of a row that have a scale of their own, or 0 if rows are not cut into such groups."""
        return 0 if self.has_block_scales else self.block[1]

    @property
    def k_multiple(self) -> int:
        return self.group or 16

    @property
    def k_blocks_per_scale(self) -> int:
        return ceil_div(self.block[1] or MAX_DIM, TILE_K)

    @property
    def groups_per_tile(self) -> int:
        return ceil_div(TILE_K, self.group or TILE_K)

    @property
    def promotions(self) -> int:
        """In each k-block of a skinny kernel."""
        return self.promotion_k and TILE_K // self.promotion_k

    @property
    def code_bytes(self) -> int:
        return TILE_N * TILE_K * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        """Of all the fields that one tile needs."""
        return TILE_N * self.groups_per_tile * sum(self.fields)

    @property
    def stage_bytes(self) -> int:
        """Of one tile in shared memory."""
        return self.code_bytes + self.scale_bytes

    @property
    def tile_bytes(self) -> int:
        """Of one stored tile. Fields that several tiles share lie elsewhere."""
        return self.stage_bytes if self.k_blocks_per_scale == 1 else self.code_bytes

    def copies(self, tiles: int, threads: int) -> int:
        """The copies of 16 bytes that each thread makes to bring this many tiles into shared memory."""
        sizes = self.tile_bytes, self.stage_bytes - self.tile_bytes
        return sum(ceil_div(tiles * size, 16 * threads) for size in sizes)


def _integers(bits: int) -> Iterator[Format]:
    """int4_g128, int4_g128_zp, int4_g128_f32 and so on: the group, then whether it has zero points and fp32 scales."""
    family = f"int{bits}"
    for group, zero_point, wide in product((128, 64, 32, WHOLE_ROW), (False, True), (False, True)):
        if group or not wide:  # a row's scale is always fp32, and lies outside the fields
            stem = f"{family}_g{group}" if group else f"{family}_row"
            yield Format(
                stem + "_zp" * zero_point + "_f32" * wide,
                bits,
                "integer",
                (1, group),
                (4 if wide else 2,) * bool(group) + (1,) * zero_point,
                promotion_k=min(group, TILE_K),
                takes_fp8=bits == 4,
                fp8_promotion_k=group * (group > 32),
                registers=4 * (bool(group) + zero_point + (group == 32)),
                tile_registers=2 * bool(group) + zero_point,
                has_zero_point=zero_point,
                family=family,
                whole_row=f"{family}_row" + "_zp" * zero_point,
                with_zero_point=f"{stem}_zp" + "_f32" * wide,
            )


def _block_format_name(rows: int, columns: int) -> str:
    return "fp8_block" if rows == columns == FP8_BLOCK else f"fp8_block_{rows}x{columns}"


def _fp8_blocks() -> Iterator[Format]:
    """The coarsest come first."""
    for columns, rows in product(FP8_BLOCKS, FP8_BLOCKS):
        yield Format(
            _block_format_name(rows, columns),
            8,
            "fp8",
            (rows, columns),
            promotion_k=min(columns, TILE_K),
            wide_promotion_k=columns,
            takes_fp8=True,
            fp8_promotion_k=columns,
            family="fp8_block",
        )


FORMATS = {
    format.name: format
    for format in (
        Format("nvfp4", 4, "nvfp4", (1, 16), (1,), takes_fp8=True),
        Format("fp8", 8, "fp8", (1, WHOLE_ROW), takes_fp8=True),
        *_fp8_blocks(),
        Format("mxfp4", 4, "mx", (1, 32), (1,), takes_fp8=True, fp16_registers=4),
        Format("mxfp8", 8, "mx", (1, 32), (1,), fp16_registers=4),
        *_integers(4),
        *_integers(8),
    )
}


# Where there are no tensors to look at, a family's name stands for its first variant.
_BY_NAME = {format.family or format.name: format for format in reversed(FORMATS.values())} | FORMATS
FORMAT_NAMES = ", ".join(dict.fromkeys(format.family or format.name for format in FORMATS.values()))


def get_format(name: str, k: int | None = None) -> Format:
    """A group as long as `k` is a whole row, so that such a weight has the same kernels under either name."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"unknown format {name!r}; known: {FORMAT_NAMES}")
    format = _BY_NAME[name]
    return FORMATS[format.whole_row] if format.whole_row and k == format.group else format


def refined(format: Format, rows: Iterable[int], columns: Iterable[int]) -> Format:
    """The block FP8 format with the largest blocks that divide these numbers, or else the smallest."""
    sides = (gcd(side, *places) for side, places in zip(format.block, (rows, columns), strict=True))
    return FORMATS[_block_format_name(*(max(side, min(FP8_BLOCKS)) for side in sides))]


def check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {value!r}")


def dtype_name(dtype: object) -> str:
    """One of DTYPES, from a torch dtype or any usual spelling."""
    name = str(dtype).lower().removeprefix("torch.")
    name = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return name


def check_shape(n: int, k: int, format: Format) -> None:
    for name, size in (("N", n), ("K", k)):
        if type(size) is not int:
            raise TypeError(f"{name} must be an integer, not {size!r}")
        if not 1 <= size <= MAX_DIM:
            raise ValueError(f"the weight's shape is {n} x {k}, but {name} must be from 1 to {MAX_DIM}")
    if k % format.k_multiple:
        raise ValueError(
            f"the weight's shape is {n} x {k}, but {format.name} needs K to be a multiple of {format.k_multiple}"
        )


def check_experts(experts: int) -> None:
    if type(experts) is not int:
        raise TypeError(f"the number of experts must be an integer, not {experts!r}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"a stack holds from 1 to {MAX_EXPERTS} experts, not {experts}")


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    """Of a matrix of block scales, padded as swizzle.py describes."""
    return (rows + ATOM_ROWS - 1) // ATOM_ROWS * ATOM_ROWS, (columns + 3) // 4 * 4


def padded_row_bytes(k: int) -> int:
    """Between the rows of four-bit weights that mm_fp4's kernels read, which copy 16 bytes at a time."""
    return (k + 31) // 32 * 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
