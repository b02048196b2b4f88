"""A weight, or a stack of experts' weights, in the layout that the kernels read."""

import copy
from dataclasses import replace
from typing import Any

import torch

from .autocast import without_autocast
from .checkpoint import parse
from .formats import get_format
from .formats.checks import spelled
from .formats.codec import Checkpoint, codec_of
from .formats.parts import per_row
from .gated import check_gated
from .input_scale import parse_input_scale
from .inputs import FP8, NVFP4_INPUTS, SIXTEEN_BITS, InputFormat, choose_inputs
from .layout import GatedTiles, Tiles
from .storage import Factors, Storage
from .w4a4 import SwizzledRows

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
TORCH_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
Scale = torch.Tensor | float


def _layout(inputs: InputFormat, gated: bool) -> type[Storage]:
    return SwizzledRows if inputs == NVFP4_INPUTS else GatedTiles if gated else Tiles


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
        self._allocate(n, k, format, dtype, device, experts, NVFP4_INPUTS if w4a4 else SIXTEEN_BITS)

    def _allocate(
        self,
        n: int,
        k: int,
        format: str,
        dtype: torch.dtype,
        device: torch.device,
        experts: int,
        inputs: InputFormat,
        gated: bool = False,
    ) -> "PackedWeight":
        spec = get_format(format, k)
        self._n, self._k, self._format, self._dtype = n, k, spec.name, dtype
        self._experts = experts  # 0 unless it is a stack
        self._inputs, self._op_format = inputs, inputs.op_format.format(self._format)
        self._gated = gated
        tiles, scales = _layout(inputs, gated).sizes(spec, self.shape)
        self._tiles = torch.zeros(tiles, dtype=torch.uint8, device=device)
        self._scales = torch.zeros(scales, dtype=torch.float32, device=device)
        self._factors: Factors = {}  # on the CPU
        self._loaded = False
        return self

    def _unloaded(self, dtype: torch.dtype, device: torch.device) -> "PackedWeight":
        """A weight of the same kind, with no values yet."""
        twin = object.__new__(PackedWeight)
        return twin._allocate(self._n, self._k, self._format, dtype, device, self._experts, self._inputs, self._gated)

    def _repacked(self, dtype: torch.dtype, device: torch.device) -> "PackedWeight":
        """The same values, for other activations."""
        return self._unloaded(dtype, device)._fill(self._checkpoint(), self._factors.get("input_scale"))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._experts, self._n, self._k) if self._experts else (self._n, self._k))

    @property
    def format(self) -> str:
        """For a format with variants, the name that they share."""
        return get_format(self._format).family or self._format

    @property
    def input_format(self) -> str | None:
        """What its activations are quantised to: "fp8", "nvfp4" or None."""
        return self._inputs.name

    @property
    def gated(self) -> bool:
        """Whether nk.linear can apply an activation to its two halves."""
        return self._gated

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
        zero_point: torch.Tensor | None = None,
    ) -> "PackedWeight":
        """Reloads at the same addresses, so captured graphs see the new values. A refused reload changes nothing.

        A weight that was packed with an `input_scale` keeps it, unless another is given.
        """
        stored = parse(weight, weight_scale, global_scale, self._format, zero_point)
        if (stored.shape, stored.format.name) != (self.shape, self._format):
            raise ValueError(
                f"cannot load a weight of shape {list(stored.shape)} and format {stored.format.name} "
                f"into one of shape {list(self.shape)} and format {self._format}"
            )
        if input_scale is None:
            return self._fill(stored, self._kept_input_scale(stored))
        if not self._inputs.has_input_scale:
            raise ValueError(
                "this weight was packed without an input_scale, so copy_ cannot give it one; pack it again"
            )
        return self._fill(stored, parse_input_scale(input_scale, stored, self._inputs))

    def _kept_input_scale(self, stored: Checkpoint) -> torch.Tensor | None:
        return parse_input_scale(self._input_scale(), stored, self._inputs) if self._inputs.has_input_scale else None

    def _input_scale(self) -> torch.Tensor | None:
        return self._factors["input_scale"].to(self.device, copy=True) if "input_scale" in self._factors else None

    def _storage(self) -> Storage:
        layout = _layout(self._inputs, self._gated)
        return layout(get_format(self._format), self.shape, self._dtype, self._tiles, self._scales)

    @torch.inference_mode()  # lets a weight that was packed in inference mode be reloaded outside it
    @without_autocast
    def _fill(self, stored: Checkpoint, input_scale: torch.Tensor | None) -> "PackedWeight":
        storage = self._storage()
        self._scales.zero_()  # its padding too, in case an engine has discarded this memory
        factors = storage.write(stored)
        if input_scale is not None:
            factors["input_scale"] = self._scales[..., -1] = input_scale
            if self._inputs.rows_hold_input_scale:
                storage.row_scales.mul_(input_scale)
        if stored.global_scale is not None:
            factors["global_scale"] = stored.global_scale
            storage.scale_rows(per_row(stored.global_scale.to(self.device), stored.shape))
        self._factors = {name: factor.cpu() for name, factor in factors.items()}
        self._loaded = True
        return self

    @without_autocast
    def _checkpoint(self) -> Checkpoint:
        if not self._loaded:
            raise ValueError("this weight has no values: it came from the meta device and nothing was loaded into it")
        factors = {name: factor.to(self.device, copy=True) for name, factor in self._factors.items()}
        return replace(self._storage().read(factors), global_scale=factors.get("global_scale"))

    def __reduce__(self) -> tuple[Any, ...]:
        stored = self._checkpoint()
        # Plain pickle cannot read torch's 8-bit floats back, so codes and scales stay bytes.
        fields = stored.weight, stored.weight_scale, stored.global_scale, self._format, self._dtype
        if self._gated:
            inputs = FP8 if self.input_format == FP8 else None
            return _unpickle, (5, *fields, self._input_scale(), stored.zero_point, inputs, True)
        if self.input_format == FP8:
            return _unpickle, (4, *fields, self._input_scale(), stored.zero_point, self.input_format)
        if stored.zero_point is not None:
            return _unpickle, (3, *fields, self._input_scale(), stored.zero_point)
        return _unpickle, (2, *fields, self._input_scale()) if self._inputs.has_input_scale else (1, *fields)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        twin = object.__new__(PackedWeight)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        extras = ["FP8 activations"] * (self.input_format == FP8) + ["input_scale"] * self._inputs.has_input_scale
        format = f"{self._format} with {' and '.join(extras)}" if extras else self._format
        format = "gated " * self._gated + format
        return f"PackedWeight({spelled(self.shape)}, {format}, for {self._dtype}, on {self.device})"


def _unpickle(version: int, *fields: Any) -> PackedWeight:
    """Saved files name this function, so it keeps its name and its module.

    Formats 2 to 5 add the input_scale, the zero_point, the input_format and `gated`. A weight is saved in the oldest
    format that holds it.
    """
    if version not in (1, 2, 3, 4, 5):
        raise ValueError(f"this weight was saved in format {version}; this release reads formats 1 to 5")
    weight, weight_scale, global_scale, format, dtype = fields[:5]
    options = dict(zip(("input_scale", "zero_point", "input_format", "gated"), fields[5:], strict=False))
    weight = weight.view(codec_of(get_format(format)).code_dtypes[0])
    return pack_weight(weight, weight_scale, global_scale, format, dtype=dtype, **options)


def pack_weight(
    weight: torch.Tensor,
    weight_scale: Scale,
    global_scale: Scale | None = None,
    format: str = "nvfp4",
    *,
    dtype: torch.dtype = torch.bfloat16,
    input_scale: Scale | None = None,
    zero_point: torch.Tensor | None = None,
    input_format: str | None = None,
    gated: bool = False,
) -> PackedWeight:
    """Packs an [N, K] weight, given as a checkpoint stores it, on the weight's device, for activations of `dtype`.

    Every scale multiplies. `global_scale` is a scalar or one value per row, which keeps fused shards exact.
    With `input_format="fp8"`, activations are quantised to FP8 in the calls where that is faster, by the `input_scale`
    if there is one. With an `input_scale` alone, nk.linear quantises its activations to NVFP4.
    Integer weights are (code - zero_point) * weight_scale. Without a `zero_point`, it is the middle code.
    A `gated` weight has an MLP's gate rows and then its up rows, and nk.linear can apply the activation to them.

    An [E, N, K] stack of experts, for nk.moe, has every tensor stacked. Its `global_scale`, and the `weight_scale` of
    "fp8", is a scalar, [E] (per expert), [E, 2] (per half: the gate rows, then the up rows) or [E, N] (per row).
    """
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"dtype is that of the activations and must be torch.bfloat16 or torch.float16, not {dtype!r}")
    stored = parse(weight, weight_scale, global_scale, format, zero_point)
    inputs = choose_inputs(stored.format, input_format, input_scale is not None)
    check_gated(gated, stored.shape, stored.format.has_block_scales or inputs == NVFP4_INPUTS)
    checked = None if input_scale is None else parse_input_scale(input_scale, stored, inputs)
    experts, n, k = (0, *stored.shape)[-3:]
    packed = object.__new__(PackedWeight)._allocate(
        n, k, stored.format.name, dtype, stored.weight.device, experts, inputs, gated
    )
    return packed._fill(stored, checked)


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
