"""Tensor maps, which describe tensors to TMA. templates/ptx/tma.cu.j2 uses them."""

import ctypes
from functools import lru_cache

from cuda.bindings import driver as cu

from . import driver

NO_MAP = bytes(128)
# On Blackwell, a map with this bit may touch any of the 128 KiB after its address. The driver sets it by the declared
# sizes, which can exceed the memory. Hopper ignores it.
_WIDE_BIT, _WIDE_BYTES = 85, 128 << 10
Extents = tuple[int, ...]  # the innermost dimension first


# A map is a pure function of its arguments, and torch's allocator hands out the same addresses again and again.
@lru_cache(maxsize=4096)
def matrix_map(device: int, address: int, rows: int, columns: int, row_stride: int, tile_rows: int) -> bytes:
    """For 16-bit values, in swizzled TMA tiles of `tile_rows` by 64."""
    span = 2 * ((rows - 1) * row_stride + columns)
    return _within(span, encode(device, address, (columns, rows), (row_stride,), (64, tile_rows)))


@lru_cache(maxsize=4096)
def tensor_map(device: int, address: int, span: int, sizes: Extents, strides: Extents, tile: Extents) -> bytes:
    """For 16-bit values in `span` bytes, in swizzled TMA tiles. `strides` count values and leave out the innermost."""
    return _within(span, encode(device, address, sizes, strides, tile))


def _within(span: int, encoded: bytes) -> bytes:
    if span >= _WIDE_BYTES:
        return encoded
    return (int.from_bytes(encoded, "little") & ~(1 << _WIDE_BIT)).to_bytes(len(encoded), "little")


def encode(device: int, address: int, sizes: Extents, strides: Extents, tile: Extents) -> bytes:
    with driver.current(device):
        encoded = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(2 * stride) for stride in strides],
            [cu.cuuint32_t(size) for size in tile],
            [cu.cuuint32_t(1)] * len(sizes),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(driver.check(encoded, "encode a TMA tensor map").getPtr(), len(NO_MAP))
