"""The weight formats and the size of their packed tiles. Imports no torch, so plans can use it."""

from dataclasses import dataclass

from ..errors import UnsupportedError

# Weights are packed in tiles of TILE_N rows by TILE_K columns; layout.py describes a tile's bytes.
TILE_N = 16
TILE_K = 64
FP8_BLOCK = 128
SLAB_ROWS = 128  # of swizzled scales
DTYPES = ("bf16", "fp16")
MAX_DIM = 2**24  # the largest N and K
MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # per weight
    group: int = 0  # weights of a row that share a scale byte; 0 if there are none

    @property
    def code_bytes(self) -> int:
        return TILE_N * TILE_K * self.bits // 8

    @property
    def tile_bytes(self) -> int:
        return self.code_bytes + (TILE_N * TILE_K // self.group if self.group else 0)

    @property
    def k_multiple(self) -> int:
        return self.group or 16


# "fp8" has a scale per tensor or per row, "fp8_block" one per 128 x 128 block. They need different kernels.
FORMATS = {
    format.name: format
    for format in (
        Format("nvfp4", 4, 16),
        Format("fp8", 8),
        Format("fp8_block", 8),
        Format("mxfp4", 4, 32),
        Format("mxfp8", 8, 32),
    )
}


def get_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; known: {', '.join(FORMATS)}")
    return FORMATS[name]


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


def check_input_format(name: str) -> None:
    if name != "nvfp4":
        raise UnsupportedError(
            f"input_scale asks for {name} activations, but only nvfp4 ones have a kernel; omit it to use 16 bits"
        )


def check_experts(experts: int) -> None:
    if type(experts) is not int:
        raise TypeError(f"the number of experts must be an integer, not {experts!r}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"a stack holds from 1 to {MAX_EXPERTS} experts, not {experts}")


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    """Of a matrix of block scales, padded as swizzle.py describes."""
    return (rows + SLAB_ROWS - 1) // SLAB_ROWS * SLAB_ROWS, (columns + 3) // 4 * 4


def padded_row_bytes(k: int) -> int:
    """Between the rows of four-bit weights that mm_fp4's kernels read, which copy 16 bytes at a time."""
    return (k + 31) // 32 * 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
