"""A weight, or a stack of experts' weights, in the layout that the kernels read."""

import copy
from typing import Any

import torch

from . import layout, recode
from .checkpoint import Checkpoint, block_grid, e8m0_values, parse, parts, per_row, spelled
from .formats import get_format
from .w4a4 import empty_bytes, parse_input_scale, read_bytes, write_bytes

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
TORCH_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
Scale = torch.Tensor | float


class PackedWeight:
    """What pack_weight returns. Its bytes are private: pickling it stores the checkpoint's layout."""

    def __init__(
        self,
        n: int,
        k: int,
        format: str,
        dtype: torch.dtype,
        device: torch.device,
        experts: int = 0,
        *,
        w4a4: bool = False,
    ) -> None:
        self._n, self._k, self._format, self._dtype = n, k, format, dtype
        self._experts = experts  # 0 unless it is a stack
        self._w4a4 = w4a4  # whether it has an input_scale, and with it the layout that mm_fp4 reads
        self._tiles = empty_bytes(n, k, device) if w4a4 else layout.empty_tiles(self.shape, get_format(format), device)
        # For each expert: one multiplier per row, then block FP8's scales or the input_scale.
        rows, columns = block_grid(n, k) if format == "fp8_block" else (0, 0)
        self._scales = torch.empty(*self.shape[:-2], n + rows * columns + w4a4, dtype=torch.float32, device=device)
        # On the CPU: the small tensors that were multiplied into _scales, to give the checkpoint back exactly.
        self._factors: dict[str, torch.Tensor] = {}
        self._loaded = False

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._experts, self._n, self._k) if self._experts else (self._n, self._k))

    @property
    def format(self) -> str:
        return self._format

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations that this weight was packed for."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._tiles.device

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device."""
        return self._tiles.nbytes + self._scales.nbytes

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """A copy on that device, or this weight if it is already there."""
        if isinstance(device, torch.dtype):
            raise TypeError("PackedWeight.to takes a device; for another dtype, call pack_weight(..., dtype=) again")
        tiles = self._tiles.to(device)
        if tiles is self._tiles:
            return self
        moved = object.__new__(PackedWeight)
        vars(moved).update(vars(self), _tiles=tiles, _scales=self._scales.to(device))
        return moved

    def copy_(
        self,
        weight: torch.Tensor,
        weight_scale: Scale,
        global_scale: Scale | None = None,
        *,
        input_scale: Scale | None = None,
    ) -> "PackedWeight":
        """Reloads at the same addresses, so captured graphs see the new values. A refused reload changes nothing.

        A weight that was packed with an `input_scale` keeps it, unless another is given.
        """
        stored = parse(weight, weight_scale, global_scale, self._format)
        if (stored.shape, stored.format.name) != (self.shape, self._format):
            raise ValueError(
                f"cannot load a weight of shape {list(stored.shape)} and format {stored.format.name} "
                f"into one of shape {list(self.shape)} and format {self._format}"
            )
        if self._w4a4:
            self._fill_w4a4(
                stored, parse_input_scale(self._input_scale() if input_scale is None else input_scale, stored)
            )
        elif input_scale is None:
            self._fill(stored)
        else:
            raise ValueError(
                "this weight was packed without an input_scale, so copy_ cannot give it one; pack it again"
            )
        return self

    @torch.inference_mode()
    def _fill_w4a4(self, stored: Checkpoint, input_scale: torch.Tensor) -> None:
        write_bytes(self._tiles, stored)
        self._factors = {"input_scale": input_scale}
        self._scales[:] = input_scale
        if stored.global_scale is not None:
            self._factors["global_scale"] = stored.global_scale.cpu()
            self._scales[: self._n] *= per_row(stored.global_scale.to(self.device), stored.shape)
        self._loaded = True

    def _input_scale(self) -> torch.Tensor | None:
        return self._factors["input_scale"].to(self.device, copy=True) if "input_scale" in self._factors else None

    @torch.inference_mode()  # lets a weight that was packed in inference mode be reloaded outside it
    def _fill(self, stored: Checkpoint) -> None:
        format, shape, n = stored.format, stored.shape, self._n
        multipliers = torch.ones(shape[:-1], dtype=torch.float32, device=self.device)
        factors = {}
        if format.name in ("mxfp4", "mxfp8"):
            factors["largest"] = self._tiles.new_empty(shape[:-1])
        for part in parts(shape):
            codes = stored.weight[part].to(self.device)
            scales = stored.weight_scale[part].to(self.device) if format.group else None
            if scales is not None and format.name == "nvfp4":
                codes, scales = recode.recode_nvfp4(codes, scales)
            elif scales is not None:
                scales, exponents = recode.recode_mx(codes, scales, format.bits)
                factors["largest"][part], multipliers[part] = exponents, e8m0_values(exponents)
            layout.write_tiles(layout.tiles_of(self._tiles, part), codes, scales, format, self._dtype)
        if not format.group:
            factors["weight_scale"] = stored.weight_scale
        if format.name == "fp8":
            multipliers.copy_(per_row(stored.weight_scale, shape))
        if format.name == "fp8_block":
            self._scales[..., n:] = stored.weight_scale.reshape(*shape[:-2], -1)
        if stored.global_scale is not None:
            factors["global_scale"] = stored.global_scale
            multipliers *= per_row(stored.global_scale.to(self.device), shape)
        self._scales[..., :n] = multipliers
        self._factors = {name: factor.cpu() for name, factor in factors.items()}
        self._loaded = True

    def _checkpoint(self) -> Checkpoint:
        format, (*rows, k) = get_format(self._format), self.shape
        if not self._loaded:
            raise ValueError("this weight has no values: it came from the meta device and nothing was loaded into it")
        factors = {name: factor.to(self.device, copy=True) for name, factor in self._factors.items()}
        if self._w4a4:
            return Checkpoint(format, *read_bytes(self._tiles, self._n, k), factors.get("global_scale"))
        weight = self._tiles.new_empty(*rows, k * format.bits // 8)
        scale = self._tiles.new_empty(*rows, k // format.group) if format.group else factors["weight_scale"]
        for part in parts(self.shape):
            codes, scales = layout.read_tiles(layout.tiles_of(self._tiles, part), format, self._dtype)
            height = part[-1].stop - part[-1].start
            weight[part] = codes[..., :height, : weight.shape[-1]]
            if format.name == "nvfp4":
                scale[part] = recode.restore_nvfp4(scales[..., :height, : scale.shape[-1]])
            elif format.group:
                scale[part] = recode.restore_mx(scales[..., :height, : scale.shape[-1]], factors["largest"][part])
        return Checkpoint(format, weight, scale, factors.get("global_scale"))

    def __reduce__(self) -> tuple[Any, ...]:
        stored = self._checkpoint()
        # Plain pickle cannot read torch's 8-bit floats back, so codes and scales stay bytes.
        fields = stored.weight, stored.weight_scale, stored.global_scale, self._format, self._dtype
        return _unpickle, (2, *fields, self._input_scale()) if self._w4a4 else (1, *fields)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        twin = object.__new__(PackedWeight)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        format = f"{self._format} with input_scale" if self._w4a4 else self._format
        return f"PackedWeight({spelled(self.shape)}, {format}, for {self._dtype}, on {self.device})"


def _unpickle(version: int, *fields: Any) -> PackedWeight:
    """Saved files name this function, so it keeps its name and its module. Format 2 adds the input_scale."""
    if version not in (1, 2):
        raise ValueError(f"this weight was saved in format {version}; this release reads formats 1 and 2")
    weight, weight_scale, global_scale, format, dtype = fields[:5]
    weight = weight.view(torch.float8_e4m3fn) if get_format(format).bits == 8 else weight
    input_scale = fields[5] if version == 2 else None
    return pack_weight(weight, weight_scale, global_scale, format, dtype=dtype, input_scale=input_scale)


def pack_weight(
    weight: torch.Tensor,
    weight_scale: Scale,
    global_scale: Scale | None = None,
    format: str = "nvfp4",
    *,
    dtype: torch.dtype = torch.bfloat16,
    input_scale: Scale | None = None,
) -> PackedWeight:
    """Packs an [N, K] weight, given as a checkpoint stores it, on the weight's device, for activations of `dtype`.

    Every scale multiplies. `global_scale` is a scalar or one value per row, which keeps fused shards exact.
    With an `input_scale`, nk.linear quantises its activations to NVFP4 too.

    An [E, N, K] stack of experts, for nk.moe, has every tensor stacked. Its `global_scale`, and the `weight_scale` of
    "fp8", is a scalar, [E] (per expert), [E, 2] (per half: the gate rows, then the up rows) or [E, N] (per row).
    """
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"dtype is that of the activations and must be torch.bfloat16 or torch.float16, not {dtype!r}")
    stored = parse(weight, weight_scale, global_scale, format)
    *experts, n, k = stored.shape
    if input_scale is None:
        packed = PackedWeight(n, k, stored.format.name, dtype, stored.weight.device, *experts)
        packed._fill(stored)
    else:
        checked = parse_input_scale(input_scale, stored)
        packed = PackedWeight(n, k, stored.format.name, dtype, stored.weight.device, w4a4=True)
        packed._fill_w4a4(stored, checked)
    return packed


def require_packed(w: object, name: str = "w") -> None:
    if not isinstance(w, PackedWeight):
        raise TypeError(f"{name} must be a PackedWeight from pack_weight, not {type(w).__name__}")


def require_matrix(w: PackedWeight) -> None:
    require_packed(w)
    if w._experts:
        raise ValueError(f"w is a stack of experts ({spelled(w.shape)}), which only nk.moe takes")


def dequantize(w: PackedWeight) -> torch.Tensor:
    """The weight's value: float32 [N, K] or [E, N, K], on its device."""
    require_packed(w)
    return w._checkpoint().dequantize()
