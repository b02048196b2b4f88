"""One matrix or stack, from an engine's parameters to a PackedWeight and back.

Packing leaves the tiles in the parameter of the codes and empties the other large ones, so a layer is held once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...checkpoints import unpacking
from ...checkpoints.algorithms import COMPRESSED, Algorithm
from ...checkpoints.stored import Tensors
from ...quant.formats import FORMATS, Format, ceil_div, refined
from ...quant.formats.codec import e8m0_values
from ...quant.formats.parts import per_row
from ...quant.packed import PackedWeight, pack_weight
from ...quant.shards import halves_apart, halves_interleaved
from .tensors import Slot, slots


def shard_format(algorithm: Algorithm, widths: Sequence[int], k: int, ranks: tuple[int, int]) -> Format:
    """`ranks` share N and K. Where a rank's part ends inside an FP8 block, repeated scales give it finer ones."""
    format = FORMATS[algorithm.format]
    rows, columns = widths if ranks[0] > 1 else widths[:-1], [k] * (ranks[1] > 1)
    if format.has_block_scales:
        format = refined(format, rows, columns)
        if any(size % side for sizes, side in zip((rows, columns), format.block, strict=True) for size in sizes):
            raise ValueError(f"its shards of {list(widths)} x {k} end inside a scale block of {min(format.block)}")
    if format.whole_row and any(width % 8 for width in widths):
        raise ValueError(f"its shards of {list(widths)} rows end inside a word of eight")
    return format


class Weight:
    """Its parameters' names start with `prefix`."""

    def __init__(
        self,
        algorithm: Algorithm,
        widths: Sequence[int],
        k: int,
        ranks: tuple[int, int],
        *,
        experts: int = 0,
        prefix: str = "",
        interleaved: bool = False,
    ) -> None:
        self.algorithm, self.widths, self.k, self.ranks = algorithm, list(widths), k, ranks
        self.prefix, self.interleaved, self.stack = prefix, interleaved, (experts,) if experts else ()
        self.format = shard_format(algorithm, widths, k, ranks)
        if interleaved and self.format.has_block_scales:
            raise ValueError("its gate and up rows take turns within a scale block")
        self.slots = slots(algorithm, self.format, widths, k, () if prefix == "w2_" else (len(widths),))
        self.packed: PackedWeight | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {self.prefix + slot.name: slot.blank(*self.stack) for slot in self.slots}

    def adapt(self, slot: Slot, loaded: Tensor) -> Tensor:
        """One of the checkpoint's tensors of scales, before the engine cuts it, as its slot holds them."""
        is_e8m0 = loaded.dtype in (torch.uint8, torch.float8_e8m0fnu)
        if not self.format.has_block_scales:
            return loaded.view(torch.uint8) if is_e8m0 and slot.dtype == torch.uint8 else loaded
        scales = e8m0_values(loaded.view(torch.uint8)) if is_e8m0 else loaded
        scales = scales.flatten(-4, -3).flatten(-2) if scales.dim() > 3 else torch.atleast_2d(scales)  # ModelOpt's
        sides = zip((-2, -1), FORMATS[self.algorithm.format].block, self.format.block, strict=True)
        for axis, stored, fine in sides:
            if stored > fine:
                scales = scales.repeat_interleave(stored // fine, axis)
                # An engine divides an expert's scales evenly among the ranks, so none may lie past its end.
                whole = (self.widths[0], self.k)[axis] * self.ranks[axis]
                if (self.stack or axis == -1) and scales.shape[axis] == ceil_div(whole, stored) * stored // fine:
                    scales = scales.narrow(axis, 0, ceil_div(whole, fine))
        return scales

    def unloaded(self, layer: Any) -> tuple[str, Tensor]:
        """The name of the scales that show it, and where they have not been loaded."""
        slot = next(slot for slot in reversed(self.slots) if slot.role in ("scales", "factors"))
        return self.prefix + slot.name, self._parameter(layer, slot).isnan()

    def pack(self, layer: Any, dtype: torch.dtype, input_format: str | None, gated: bool = False) -> PackedWeight:
        """A reload goes to the same addresses, which captured graphs hold."""
        codes = self.codes(layer)
        if self.packed is not None and self._holds_tiles(layer):
            return self.packed
        name, missing = self.unloaded(layer)
        if self.packed is None and missing.all():
            raise ValueError(
                f"the engine asked to pack it before it had loaded any {name}. The checkpoint lacks that tensor, or "
                "the load format stores weights as the engine's own kernels want them, which the plugin cannot read"
            )
        if missing.any() and not missing.all():
            raise ValueError(f"{name} is NaN, or the checkpoint lacks it for a part of the layer")
        if self.packed is None:
            weight, scales, factors, zero_point = self._read(layer)
            options: dict[str, Any] = {"dtype": dtype, "zero_point": zero_point, "input_format": input_format}
            format = self.format.family if self.format.has_block_scales else self.format.name  # the scales tell which
            self.packed = pack_weight(weight, scales, factors, format, gated=gated, **options)
        elif not missing.all():
            weight, scales, factors, zero_point = self._read(layer)
            self.packed.copy_(weight, scales, factors, zero_point=zero_point)
        for slot in self._large_slots():
            parameter = self._parameter(layer, slot)
            parameter.data = parameter.new_empty(0)
        codes.data = self.packed._tiles
        return self.packed

    def unpack(self, layer: Any) -> None:
        """Before a reload. Integers come back blank, so a reload must give all of such a layer or none of it."""
        if self.packed is None or not self._holds_tiles(layer):
            return
        if self.format.whole_row:
            tensors = [slot.blank(*self.stack).to(self.packed.device) for slot in self._large_slots()]
        else:
            tensors = [*self.packed._checkpoint().tensors()[:2]][: len(self._large_slots())]
            tensors = [halves_interleaved(each) if self.interleaved else each for each in tensors]
        for slot, tensor in zip(self._large_slots(), tensors, strict=True):
            self._parameter(layer, slot).data = tensor.view(slot.dtype)

    def codes(self, layer: Any) -> Tensor:
        return self._parameter(layer, self.slots[0])

    def _holds_tiles(self, layer: Any) -> bool:
        return self.codes(layer).dim() > len(self.stack) + 2

    def _large_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.role == "codes" or (self.format.group and slot.k_axis is not None)]

    def _parameter(self, layer: Any, slot: Slot) -> Tensor:
        parameter: Tensor = getattr(layer, self.prefix + slot.name)
        return parameter

    def _read(self, layer: Any) -> Tensors:
        found = self._read_integers(layer) if self.format.whole_row else self._read_floats(layer)
        if not self.interleaved:
            return found
        weight, scales, factors, zero_point = found
        shape = (*self.stack, sum(self.widths), self.k)
        scales = per_row(scales, shape) if self.format.name == "fp8" else scales
        factors = factors if factors is None else halves_apart(per_row(factors, shape))
        zero_point = zero_point if zero_point is None else halves_apart(zero_point)
        return halves_apart(weight), halves_apart(scales), factors, zero_point

    def _read_floats(self, layer: Any) -> Tensors:
        found = {}
        for slot in self.slots:
            tensor = self._parameter(layer, slot).data
            if slot.per_shard and not self.stack:  # each shard keeps its own
                tensor = torch.cat([each.expand(width) for each, width in zip(tensor, self.widths, strict=True)])
            found[slot.role] = tensor.flatten(len(self.stack)) if slot.k_axis is None and slot.shape else tensor
        factors = found.get("factors")
        if factors is not None and self.algorithm.dialect == COMPRESSED:  # its global scales divide
            factors = factors.reciprocal()
        return found["codes"], found["scales"], factors, None

    def _read_integers(self, layer: Any) -> Tensors:
        whole = {slot.name: self._parameter(layer, slot).data for slot in self.slots}
        each = [{name: part[index] for name, part in whole.items()} for index in range(sum(self.stack))] or [whole]
        parts = [unpacking.unpack(one, self.algorithm.dialect, self.format, sum(self.widths), self.k) for one in each]
        if not self.stack:
            return parts[0]
        zero_points = [part[3] for part in parts if part[3] is not None]
        codes, scales = torch.stack([part[0] for part in parts]), torch.stack([part[1] for part in parts])
        return codes, scales, None, torch.stack(zero_points) if zero_points else None
