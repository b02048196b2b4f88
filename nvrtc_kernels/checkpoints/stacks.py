"""Experts that a checkpoint stores stacked, seen as the layers of one expert after another.

| Dialect    | Suffixes of gate_up_proj and down_proj  | Codes                  |
| gpt-oss    | _blocks and _scales                     | [E, N, K/32, 16]       |
| ModelOpt   | none, _weight_scale and _weight_scale_2 | [E, K, N] or [E, N, K] |
| native FP8 | none and _scale_inv                     | the same               |
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..quant.formats import MAX_EXPERTS
from .headers import PLAIN_DTYPES, STACK, Header

# The layers of one expert that each stack holds, by ModelOpt's names.
LEAVES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_SUFFIXES = {"": "weight", "_blocks": "weight", "_scales": "weight_scale", "_scale_inv": "weight_scale_inv"}
_SUFFIXES |= {f"_{leaf}": leaf for leaf in ("weight_scale", "weight_scale_2", "input_scale")}


@dataclass(frozen=True)
class Part:
    """One layer's share of a stacked tensor."""

    key: str
    expert: int
    layer: int
    layers: int  # that the stack holds for an expert
    transposed: bool
    interleaved: bool  # whether the layers' rows take turns

    def of(self, stack: Tensor) -> Tensor:
        own = stack[self.expert % len(stack)] if stack.dim() else stack  # one scale may serve all experts
        own = own.flatten(1) if self.key.endswith("_blocks") else own.T if self.transposed and own.dim() == 2 else own
        if not own.dim() or len(own) == 1:  # the layers share it
            return own
        if len(own) % self.layers:
            raise ValueError(f"cannot load {self.key}: its gate and up rows share a scale")
        return own[self.layer :: self.layers] if self.interleaved else own.chunk(self.layers)[self.layer]


def unstacked(header: Header, interleaved: bool) -> tuple[Header, dict[str, Part]]:
    """The header with each expert's layers in place of the quantised stacks, and where those layers lie."""
    found, parts = dict(header), {}
    for key, (dtype, shape) in header.items():
        if not (match := STACK.fullmatch(key)) or dtype in PLAIN_DTYPES or len(shape) != 3 + bool(match[3]):
            continue
        if shape[0] > MAX_EXPERTS:
            raise ValueError(f"cannot load {key}: it has {shape[0]} experts; the limit is {MAX_EXPERTS}")
        module, stack, leaves = match[1], match[2], LEAVES[match[2]]
        layout = len(leaves), not match[3] and _is_transposed(header, module), interleaved
        for suffix, leaf in _SUFFIXES.items():
            if (whole := f"{module}.{stack}{suffix}") not in found:
                continue
            dtype, sizes = found.pop(whole)
            if sizes and sizes[0] not in (1, shape[0]):
                raise ValueError(f"cannot load {whole}: it has {sizes[0]} experts, but {key} has {shape[0]}")
            for layer, name in enumerate(leaves):
                share = list(Part(whole, 0, layer, *layout).of(torch.empty(sizes, device="meta")).shape)
                for expert in range(shape[0]):
                    if (own := f"{module}.{expert}.{name}.{leaf}") in found:
                        raise ValueError(f"cannot load {whole}: the checkpoint also has {own}, and only one can count")
                    found[own], parts[own] = (dtype, share), Part(whole, expert, layer, *layout)
    return found, parts


def _is_transposed(header: Header, module: str) -> bool:
    """Either of a module's stacks may be square, but the two together have only one reading."""
    shapes = {name: header[f"{module}.{name}"] for name in LEAVES if f"{module}.{name}" in header}
    if "gate_up_proj" not in shapes or "down_proj" not in shapes:
        return False
    (_, up), (dtype, down) = shapes["gate_up_proj"], shapes["down_proj"]
    per_item = 2 if dtype == "U8" else 1
    return up[-1] == 2 * down[-2] * per_item and up[-2] != 2 * down[-1] * per_item
