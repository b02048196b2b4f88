"""Descriptions of tensors for Hopper's copy engine. templates/ptx/tensor_map.cu.j2 uses them."""

import ctypes
from functools import lru_cache

from cuda.bindings import driver as cu

from . import driver

NO_MAP = bytes(128)
Extents = tuple[int, ...]  # the innermost dimension first


# A map is a pure function of its arguments, and torch's allocator hands out the same addresses again and again.
@lru_cache(maxsize=4096)
def matrix_map(device: int, address: int, rows: int, columns: int, row_stride: int, box_rows: int) -> bytes:
    """For 16-bit values, in swizzled boxes of `box_rows` by 64."""
    return encode(device, address, (columns, rows), (row_stride,), (64, box_rows))


@lru_cache(maxsize=4096)
def tensor_map(device: int, address: int, sizes: Extents, strides: Extents, box: Extents) -> bytes:
    """For 16-bit values, in swizzled boxes. `strides` count values and leave out the innermost, which is 1."""
    return encode(device, address, sizes, strides, box)


def encode(device: int, address: int, sizes: Extents, strides: Extents, box: Extents) -> bytes:
    with driver.current(device):
        encoded = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(2 * stride) for stride in strides],
            [cu.cuuint32_t(size) for size in box],
            [cu.cuuint32_t(1)] * len(sizes),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(driver.check(encoded, "describe a tensor to the copy engine").getPtr(), len(NO_MAP))
