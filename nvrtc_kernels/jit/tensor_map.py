"""Descriptions of matrices for Hopper's copy engine. templates/ptx/tensor_map.cu.j2 uses them."""

import ctypes
from functools import lru_cache

from cuda.bindings import driver as cu

from . import driver

NO_MAP = bytes(128)


# A map is a pure function of its arguments, and torch's allocator hands out the same addresses again and again.
@lru_cache(maxsize=4096)
def matrix_map(device: int, address: int, rows: int, columns: int, row_stride: int, box_rows: int) -> bytes:
    """For 16-bit values, in swizzled boxes of `box_rows` by 64."""
    with driver.current(device):
        encoded = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            [cu.cuuint64_t(columns), cu.cuuint64_t(rows)],
            [cu.cuuint64_t(2 * row_stride)],
            [cu.cuuint32_t(64), cu.cuuint32_t(box_rows)],
            [cu.cuuint32_t(1), cu.cuuint32_t(1)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(driver.check(encoded, "describe a matrix to the copy engine").getPtr(), len(NO_MAP))
