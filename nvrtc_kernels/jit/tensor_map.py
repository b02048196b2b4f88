"""Tensor maps, which describe tensors to TMA. templates/ptx/tma.cu.j2 uses them."""

import ctypes
from functools import lru_cache

from cuda.bindings import driver as cu

from . import driver

NO_MAP = bytes(128)
Extents = tuple[int, ...]  # the innermost dimension first


# A map is a pure function of its arguments, and torch's allocator hands out the same addresses again and again.
@lru_cache(maxsize=4096)
def matrix_map(device: int, address: int, rows: int, columns: int, row_stride: int, tile_rows: int) -> bytes:
    """For 16-bit values, in swizzled TMA tiles of `tile_rows` by 64."""
    return encode(device, address, (columns, rows), (row_stride,), (64, tile_rows))


@lru_cache(maxsize=4096)
def tensor_map(device: int, address: int, sizes: Extents, strides: Extents, tile: Extents) -> bytes:
    """For 16-bit values, in swizzled TMA tiles. `strides` count values and leave out the innermost, which is 1."""
    return encode(device, address, sizes, strides, tile)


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
