"""A weight as checkpoints store it: its checks and its exact value."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .formats import FP8_BLOCK, Format, ceil_div, check_shape, get_format

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SLICE_WEIGHTS = 2**25


@dataclass(frozen=True)
class Checkpoint:
    format: Format
    weight: torch.Tensor  # uint8 [N, K * bits / 8]
    weight_scale: torch.Tensor  # uint8 [N, K / group], or float32 in its stored shape for the FP8 formats
    global_scale: torch.Tensor | None  # float32, in its stored shape

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1] * 8 // self.format.bits

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """With the dtypes that ModelOpt writes."""
        weight = self.weight.view(torch.float8_e4m3fn) if self.format.bits == 8 else self.weight
        scale = self.weight_scale.view(torch.float8_e4m3fn) if self.format.name == "nvfp4" else self.weight_scale
        return weight, scale, self.global_scale

    def dequantize(self) -> torch.Tensor:
        """float32 [N, K]: code * (scale * global scale), bracketed as ModelOpt does."""
        n, k = self.shape
        dense = torch.empty(n, k, dtype=torch.float32, device=self.weight.device)
        for rows in row_slices(n, k):
            scale, width = self._scales(rows)
            if self.global_scale is not None:
                scale = scale * per_row(self.global_scale, n)[rows, None]
            dense[rows] = code_values(self.weight[rows], self.format) * scale.repeat_interleave(width, 1)[:, :k]
        return dense

    def _scales(self, rows: slice) -> tuple[torch.Tensor, int]:
        """These rows' scales in float32, and how many weights each covers."""
        n, k = self.shape
        if self.format.name == "fp8":
            return per_row(self.weight_scale, n)[rows, None], 1
        if self.format.name == "fp8_block":
            blocks = torch.arange(n, device=self.weight.device)[rows] // FP8_BLOCK
            return self.weight_scale.reshape(block_grid(n, k))[blocks], FP8_BLOCK
        stored = self.weight_scale[rows]
        scale = stored.view(torch.float8_e4m3fn).float() if self.format.name == "nvfp4" else e8m0_values(stored)
        return scale, self.format.group


def row_slices(n: int, k: int) -> Iterator[slice]:
    """Runs of rows, on block borders, that keep temporary tensors to a fraction of a large weight's size."""
    weights = min(_SLICE_WEIGHTS, max(n * k // 8, 2**20))
    step = FP8_BLOCK * max(1, weights // (FP8_BLOCK * k))
    return (slice(start, min(start + step, n)) for start in range(0, n, step))


def per_row(scale: torch.Tensor, n: int) -> torch.Tensor:
    return scale.reshape(-1).expand(n)


def block_grid(n: int, k: int) -> tuple[int, int]:
    return ceil_div(n, FP8_BLOCK), ceil_div(k, FP8_BLOCK)


def e8m0_values(exponents: torch.Tensor) -> torch.Tensor:
    """2^(byte - 127) in float32. Byte 0 is a subnormal."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def code_values(codes: torch.Tensor, format: Format) -> torch.Tensor:
    if format.bits == 8:
        return codes.view(torch.float8_e4m3fn).float()
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=codes.device)
    return values[torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()]


def parse(weight: object, weight_scale: object, global_scale: object, format_name: str) -> Checkpoint:
    """Checks a caller's tensors, values included, and puts them on the weight's device."""
    format = get_format(format_name)
    code_dtypes = (torch.uint8, torch.float4_e2m1fn_x2) if format.bits == 4 else (torch.float8_e4m3fn,)
    codes = _bytes("weight", weight, code_dtypes, format)
    if codes.dim() != 2:
        raise ValueError(f"weight must have two dimensions, but its shape is {list(codes.shape)}")
    if codes.device.type not in ("cpu", "cuda"):
        raise ValueError(f"weight must be on a CPU or CUDA device, not {codes.device}")
    n, k = codes.shape[0], codes.shape[1] * 8 // format.bits
    check_shape(n, k, format)

    if format.group:
        typed = torch.float8_e4m3fn if format.name == "nvfp4" else torch.float8_e8m0fnu
        scale = _bytes("weight_scale", weight_scale, (typed, torch.uint8), format).to(codes.device)
        if scale.shape != (n, k // format.group):
            raise ValueError(
                f"weight_scale must have shape {[n, k // format.group]} for a {n} x {k} {format.name} weight "
                f"(row-major, not swizzled), not {list(scale.shape)}"
            )
        _refuse_nan("weight_scale", scale, 0x7F if format.name == "nvfp4" else 0xFF)
    else:
        scale = _floats("weight_scale", weight_scale, codes.device)
        format = _fp8_format(format, scale, n, k)
    if format.bits == 8:
        _refuse_nan("weight", codes, 0x7F)

    factor = None if global_scale is None else _floats("global_scale", global_scale, codes.device)
    if factor is not None and not _is_per_row(factor, n):
        raise ValueError(f"global_scale must be a scalar or have shape [{n}], not {list(factor.shape)}")
    return Checkpoint(format, codes, scale, factor)


def _is_per_row(scale: torch.Tensor, n: int) -> bool:
    return scale.numel() == 1 or scale.shape in ((n,), (n, 1))


def _fp8_format(asked: Format, scale: torch.Tensor, n: int, k: int) -> Format:
    if asked.name == "fp8" and _is_per_row(scale, n):
        return asked
    rows, columns = block_grid(n, k)
    if scale.shape in ((rows, columns), (rows, 1, columns, 1)):
        return get_format("fp8_block")
    others = f"be a scalar, have shape [{n}] (per row) or " if asked.name == "fp8" else ""
    raise ValueError(
        f"weight_scale of a {n} x {k} {asked.name} weight must {others}have shape [{rows}, {columns}] "
        f"(per 128 x 128 block), not {list(scale.shape)}"
    )


def _bytes(name: str, value: object, dtypes: tuple[torch.dtype, ...], format: Format) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))} for {format.name}, not {value.dtype}")
    return value.detach().view(torch.uint8)


def _floats(name: str, value: object, device: torch.device) -> torch.Tensor:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor or a number, not {type(value).__name__}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
    floats = value.detach().to(device, torch.float32, copy=True)
    if not floats.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return floats


def _refuse_nan(name: str, stored: torch.Tensor, nan_bits: int) -> None:
    """The kernels' decoding has no NaN: it would read one as a large number."""
    for rows in row_slices(*stored.shape):
        if (found := stored[rows] & nan_bits == nan_bits).any():
            row, column = found.nonzero()[0].tolist()
            raise ValueError(f"{name} holds NaN at [{rows.start + row}, {column}]")
