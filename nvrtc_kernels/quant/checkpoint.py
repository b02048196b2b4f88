"""A weight, or a stack of experts' weights, as checkpoints store it: its checks and its exact value."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .formats import FP8_BLOCK, Format, ceil_div, check_experts, check_shape, get_format

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SLICE_WEIGHTS = 2**25
Shape = tuple[int, ...]  # (N, K) or (E, N, K)
Part = tuple[slice, ...]  # of every dimension but K


@dataclass(frozen=True)
class Checkpoint:
    """A stack's tensors have the experts as a first dimension."""

    format: Format
    weight: torch.Tensor  # uint8 [N, K * bits / 8]
    weight_scale: torch.Tensor  # uint8 [N, K / group], or float32 in its stored shape for the FP8 formats
    global_scale: torch.Tensor | None  # float32, in its stored shape

    @property
    def shape(self) -> Shape:
        return *self.weight.shape[:-1], self.weight.shape[-1] * 8 // self.format.bits

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """With the dtypes that ModelOpt writes."""
        weight = self.weight.view(torch.float8_e4m3fn) if self.format.bits == 8 else self.weight
        scale = self.weight_scale.view(torch.float8_e4m3fn) if self.format.name == "nvfp4" else self.weight_scale
        return weight, scale, self.global_scale

    def dequantize(self) -> torch.Tensor:
        """float32: code * (scale * global scale), bracketed as ModelOpt does."""
        shape = self.shape
        dense = torch.empty(shape, dtype=torch.float32, device=self.weight.device)
        factor = None if self.global_scale is None else per_row(self.global_scale, shape)
        for part in parts(shape):
            scale, width = self._scales(part)
            if factor is not None:
                scale = scale * factor[part][..., None]
            scale = scale.repeat_interleave(width, -1)[..., : shape[-1]]
            dense[part] = code_values(self.weight[part], self.format) * scale
        return dense

    def _scales(self, part: Part) -> tuple[torch.Tensor, int]:
        """These rows' scales in float32, and how many weights each covers."""
        *experts, n, k = self.shape
        if self.format.name == "fp8":
            return per_row(self.weight_scale, self.shape)[part][..., None], 1
        if self.format.name == "fp8_block":
            blocks = torch.arange(n, device=self.weight.device)[part[-1]] // FP8_BLOCK
            return self.weight_scale.reshape(*experts, *block_grid(n, k))[part[:-1]][..., blocks, :], FP8_BLOCK
        stored = self.weight_scale[part]
        scale = stored.view(torch.float8_e4m3fn).float() if self.format.name == "nvfp4" else e8m0_values(stored)
        return scale, self.format.group


def _slice_weights(weights: int) -> int:
    return min(_SLICE_WEIGHTS, max(weights // 8, 2**20))


def row_slices(n: int, k: int) -> Iterator[slice]:
    """Runs of rows, on block borders, that keep temporary tensors to a fraction of a large weight's size."""
    return _runs(n, FP8_BLOCK * max(1, _slice_weights(n * k) // (FP8_BLOCK * k)))


def parts(shape: Shape) -> Iterator[Part]:
    """row_slices for a weight or a stack. Small experts go several at a time."""
    n, k = shape[-2:]
    if len(shape) == 2:
        return ((rows,) for rows in row_slices(n, k))
    if together := _slice_weights(shape[0] * n * k) // (n * k):
        return ((experts, slice(0, n)) for experts in _runs(shape[0], together))
    return ((expert, rows) for expert in _runs(shape[0], 1) for rows in row_slices(n, k))


def _runs(size: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def per_row(scale: torch.Tensor, shape: Shape) -> torch.Tensor:
    """One value for each row, from one for everything, for each expert, for each half of an expert or for each row."""
    if len(shape) == 2 or scale.numel() == 1:
        return scale.reshape(-1).expand(shape[:-1])
    scale = scale.reshape(shape[0], -1, 1)
    return scale.expand(-1, -1, shape[1] // scale.shape[1]).flatten(1)


def block_grid(n: int, k: int) -> tuple[int, int]:
    return ceil_div(n, FP8_BLOCK), ceil_div(k, FP8_BLOCK)


def e8m0_values(exponents: torch.Tensor) -> torch.Tensor:
    """2^(byte - 127) in float32. Byte 0 is a subnormal."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def code_values(codes: torch.Tensor, format: Format) -> torch.Tensor:
    if format.bits == 8:
        return codes.view(torch.float8_e4m3fn).float()
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=codes.device)
    return values[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]


def parse(weight: object, weight_scale: object, global_scale: object, format_name: str) -> Checkpoint:
    """Checks a caller's tensors, values included, and puts them on the weight's device."""
    format = get_format(format_name)
    code_dtypes = (torch.uint8, torch.float4_e2m1fn_x2) if format.bits == 4 else (torch.float8_e4m3fn,)
    codes = _bytes("weight", weight, code_dtypes, format)
    check_dimensions("weight", codes)
    if codes.device.type not in ("cpu", "cuda"):
        raise ValueError(f"weight must be on a CPU or CUDA device, not {codes.device}")
    n, k = codes.shape[-2], codes.shape[-1] * 8 // format.bits
    shape = *codes.shape[:-1], k
    check_shape(n, k, format)

    if format.group:
        typed = torch.float8_e4m3fn if format.name == "nvfp4" else torch.float8_e8m0fnu
        scale = _bytes("weight_scale", weight_scale, (typed, torch.uint8), format).to(codes.device)
        if list(scale.shape) != (wanted := [*shape[:-1], k // format.group]):
            raise ValueError(
                f"weight_scale must have shape {wanted} for a {spelled(shape)} {format.name} weight "
                f"(row-major, not swizzled), not {list(scale.shape)}"
            )
        _refuse_nan("weight_scale", scale, 0x7F if format.name == "nvfp4" else 0xFF)
    else:
        scale = _floats("weight_scale", weight_scale, codes.device)
        format = _fp8_format(format, scale, shape)
    if format.bits == 8:
        _refuse_nan("weight", codes, 0x7F)

    factor = None if global_scale is None else _floats("global_scale", global_scale, codes.device)
    if factor is not None and not _is_per_row(factor, shape):
        raise ValueError(f"global_scale must be a scalar or have shape {_row_shapes(shape)}, not {list(factor.shape)}")
    return Checkpoint(format, codes, scale, factor)


def check_dimensions(name: str, tensor: torch.Tensor) -> None:
    if tensor.dim() not in (2, 3):
        raise ValueError(
            f"{name} must have two dimensions, or three for a stack of experts, but its shape is {list(tensor.shape)}"
        )
    if tensor.dim() == 3:
        check_experts(len(tensor))


def spelled(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _is_per_row(scale: torch.Tensor, shape: Shape) -> bool:
    if scale.numel() == 1 or scale.shape in (shape[:-1], (*shape[:-1], 1)):
        return True
    if len(shape) == 2:
        return False
    experts, n, _ = shape
    return scale.shape in ((experts,), (experts, 1), (experts, 1, 1)) or (scale.shape == (experts, 2) and n % 2 == 0)


def _row_shapes(shape: Shape) -> str:
    others = f"[{shape[0]}] (per expert), [{shape[0]}, 2] (per half, for an even N) or " if len(shape) == 3 else ""
    return f"{others}{list(shape[:-1])} (per row)"


def _fp8_format(asked: Format, scale: torch.Tensor, shape: Shape) -> Format:
    if asked.name == "fp8" and _is_per_row(scale, shape):
        return asked
    experts, (rows, columns) = shape[:-2], block_grid(*shape[-2:])
    if scale.shape in ((*experts, rows, columns), (*experts, rows, 1, columns, 1)):
        return get_format("fp8_block")
    others = f"be a scalar, have shape {_row_shapes(shape)} or " if asked.name == "fp8" else ""
    raise ValueError(
        f"weight_scale of a {spelled(shape)} {asked.name} weight must {others}have shape {[*experts, rows, columns]} "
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
    for part in parts(stored.shape):
        if (found := stored[part] & nan_bits == nan_bits).any():
            *within, column = found.nonzero()[0].tolist()
            rows = [run.start + index for run, index in zip(part, within, strict=True)]
            raise ValueError(f"{name} holds NaN at {[*rows, column]}")
