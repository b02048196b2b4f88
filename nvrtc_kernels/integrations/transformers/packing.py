"""A target's tensors -> the module that runs them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...checkpoints.stored import StoredLayer, StoredModel
from ...errors import UnsupportedError
from ...ops.linear.module import QuantLinear
from ...quant.checkpoint import parse
from ...quant.formats import FORMATS
from ...quant.formats.codec import Checkpoint
from ...quant.packed import PackedWeight
from ...quant.shards import naming
from .experts import (
    function_of,
    gate_splits_a_block,
    is_interleaved,
    is_transposed,
    pack_onto,
    replace_experts,
    stack_experts,
    stacks_of,
)
from .layers import is_linear
from .targets import Target


def packed_bytes(target: Target) -> int:
    if _why_dense(target):
        return sum(getattr(target.module, name).nbytes for name in target.names)
    return sum(each.n * each.k * FORMATS[each.format].stage_bytes // 1024 for each in target.layers.values())


def load_target(
    target: Target, stored: StoredModel, dtype: torch.dtype, device: torch.device
) -> tuple[nn.Module, str | None]:
    """Also says why, if the module is the model's own with dequantised weights."""
    module = target.module
    if reason := _why_dense(target):
        if is_transposed(module) or is_interleaved(module):
            raise UnsupportedError(f"cannot load {target.path}: no kernel serves it ({reason})")
        for name, experts in target.names.items():
            dense = torch.empty_like(getattr(module, name), device=device, dtype=dtype)
            parts = [part for each in experts for part in each]
            for rows, part in zip(dense.view(len(parts), -1), parts, strict=True):
                rows.copy_(_dequantize(target, stored, part).flatten())
            delattr(module, name)
            module.register_parameter(name, nn.Parameter(dense))
        return module, reason

    def pack(name: str) -> PackedWeight:
        """The tensors stay on the CPU, and only slices of them visit the device."""
        layers = [[target.layers[part] for part in parts] for parts in target.names[name]]
        shards, format = [[stored.read(layer) for layer in parts] for parts in layers], layers[0][0].format
        with _blaming(target, stored):
            whole = shards[0][0] if is_linear(module) else stack_experts(shards, format)
            return pack_onto(whole, format, dtype, device)

    if is_linear(module):
        return QuantLinear(pack("weight"), module.bias), None
    up, down = stacks_of(module)
    formats = [target.layers[target.names[name][0][0]].format for name in (up, down)]
    return replace_experts(module, pack(up), pack(down), formats), None


def _why_dense(target: Target) -> str | None:
    if target.tied:
        return "its weight is tied"
    if is_linear(target.module):
        return None
    if not function_of(target.module):
        return f"a {type(target.module).__name__}"
    for experts in target.names.values():
        formats = {target.layers[part].format if part in target.layers else None for each in experts for part in each}
        if len(formats) > 1 or len(target.names) < 2:
            return "its experts differ in format"
        if experts[0][1:] and gate_splits_a_block((gate := target.layers[experts[0][0]]).n, gate.format):
            return "its gate rows end inside a scale block"
    return None


def _dequantize(target: Target, stored: StoredModel, name: str) -> Tensor:
    if (layer := target.layers.get(name)) is None:
        return stored.tensor(f"{name}.weight")
    return _parsed(stored, layer).dequantize()


def _parsed(stored: StoredModel, layer: StoredLayer) -> Checkpoint:
    weight, weight_scale, global_scale, zero_point = stored.read(layer)
    with naming(f"cannot load {layer.name}"):
        return parse(weight, weight_scale, global_scale, layer.format, zero_point)


@contextmanager
def _blaming(target: Target, stored: StoredModel) -> Iterator[None]:
    """Finds the one layer that is at fault among a thousand that were packed together."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError):
        for layer in target.layers.values():
            _parsed(stored, layer)
        with naming(f"cannot load {target.path}"):
            raise
