"""nk.moe in place of a transformers experts module."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.stacks import LEAVES
from ...checkpoints.stored import Tensors
from ...ops.moe.op import moe
from ...ops.moe.problem import ACTIVATIONS, CLAMPED
from ...ops.moe.reference import activate
from ...quant.autocast import without_autocast
from ...quant.checkpoint import parse
from ...quant.formats import FORMATS, refined
from ...quant.formats.parts import block_grid
from ...quant.packed import DTYPE_NAMES, PackedWeight
from ...quant.shards import fuse_shards, halves_apart, halves_interleaved

_STATE_NAMES = ("weight", "weight_scale", "weight_scale_2", "weight_zero_point")


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") or _is_llama4(module)


def _is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_transposed(module: nn.Module) -> bool:
    return getattr(module, "is_transposed", _is_llama4(module))


def is_interleaved(module: nn.Module) -> bool:
    return not getattr(module, "is_concatenated", True)


def stacks_of(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def function_of(module: Any) -> tuple[str, float | None] | None:
    """nk.moe's activation and limit for what a transformers experts module computes, if it has them."""
    if not is_experts(module) or getattr(module, "has_post_expert_norm", False):
        return None
    stacks = stacks_of(module)
    known = {*stacks, *(f"{stack}_bias" for stack in stacks)}
    if not all(hasattr(module, stack) for stack in stacks) or dict(module.named_parameters()).keys() - known:
        return None
    # Tried, not looked up: some models clamp or shift inside a function of their own.
    gate = torch.tensor([[-300.0, -2, -0.5, 0.5, 2, 300]], dtype=torch.float32, device="cpu")
    is_gated = stacks[0] == "gate_up_proj"
    h = torch.cat([gate, -gate], 1) if is_gated else gate
    if hasattr(module, "_apply_gate") and is_gated:
        found = module._apply_gate(halves_interleaved(h) if is_interleaved(module) else h)
    else:
        found = module.act_fn(gate) * (-gate if is_gated else 1)
    limits = [value for name, value in vars(module).items() if "limit" in name and type(value) in (int, float)]
    for activation in (name for name, rows in ACTIVATIONS.items() if rows == 1 + is_gated):
        for limit in [None, *limits * (activation in CLAMPED)]:
            if torch.allclose(found, activate(h, activation, limit)):
                return activation, limit
    return None


def gate_splits_a_block(width: int, format: str) -> bool:
    """Even one of the finest."""
    return bool(width % refined(FORMATS[format], [width], []).block[0]) and FORMATS[format].has_block_scales


def replace_experts(module: Any, w_up: PackedWeight, w_down: PackedWeight, formats: Sequence[str]) -> "QuantExperts":
    """For a module that function_of knows. `formats` are those of each expert's own layers."""
    ours = (Llama4Experts if _is_llama4(module) else QuantExperts)(w_up, w_down, *function_of(module) or ())
    ours.formats, ours.interleaved = formats, is_interleaved(module)
    for stack in stacks_of(module):
        if (bias := getattr(module, f"{stack}_bias", None)) is not None:
            ours.register_parameter(f"{stack}_bias", bias.requires_grad_(False))
    return ours


@without_autocast
def stack_experts(experts: Sequence[Sequence[Tensors]], format: str) -> Tensors:
    """From each expert's layers, all of one shape."""
    weights, scales, factors, zero_points = zip(*(shard for shards in experts for shard in shards), strict=True)
    n, k = len(weights[0]), weights[0].shape[1] * 8 // FORMATS[format].bits

    def rows(tensors: Sequence[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat(list(tensors)), 0, (len(experts), -1))

    def multipliers(tensors: Sequence[Tensor]) -> Tensor:
        size = 1 if all(tensor.numel() == 1 for tensor in tensors) else n
        return rows([tensor.float().reshape(-1).expand(size) for tensor in tensors])

    if FORMATS[format].has_block_scales:  # a gate that ends inside a block gets finer ones
        scales = tuple(scale.reshape(block_grid(n, k, FORMATS[format].block)) for scale in scales)
        count = len(experts[0])
        layers = [(rows(weights[index::count]), rows(scales[index::count])) for index in range(count)]
        return *fuse_shards(layers, format)[:2], None, None
    scale = multipliers(scales) if format == "fp8" else rows(scales)
    factor = None
    if any(each is not None for each in factors):
        factor = multipliers([torch.ones(1) if each is None else each for each in factors])
    return rows(weights), scale, factor, rows(zero_points) if FORMATS[format].has_zero_point else None


def pack_onto(tensors: Tensors, format: str, dtype: torch.dtype, device: torch.device) -> PackedWeight:
    """Only slices of the tensors visit the device."""
    stored = parse(*tensors[:3], format, tensors[3])
    *experts, n, k = stored.shape
    return PackedWeight(n, k, stored.format.name, dtype, device, *experts)._fill(stored, None)


class QuantExperts(nn.Module):
    """Its state_dict lists the experts one by one, as a ModelOpt checkpoint does."""

    limit: float | None = None
    formats: Sequence[str] = ()  # of the checkpoint, whose blocks may be larger than a stack's
    interleaved = False  # whether the gate's biases and up's take turns

    def __init__(self, w_up: PackedWeight, w_down: PackedWeight, activation: str, limit: float | None = None) -> None:
        super().__init__()
        self.w_up, self.w_down, self.activation, self.limit = w_up, w_down, activation, limit
        self.num_experts = w_up.shape[0]
        self.batch_invariant = False

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up_bias, down_bias = (self._parameters.get(f"{stack}_bias") for stack in self._names())
        return moe(
            hidden_states,
            self.w_up,
            self.w_down,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            limit=self.limit,
            up_bias=halves_apart(up_bias) if self.interleaved and up_bias is not None else up_bias,
            down_bias=down_bias,
            batch_invariant=self.batch_invariant,
        )

    def _names(self) -> tuple[str, str]:
        return "up_proj" if self.activation == "relu2" else "gate_up_proj", "down_proj"

    def stacks(self) -> list[tuple[PackedWeight, tuple[str, ...], str]]:
        """Each with an expert's layers in it, and their format."""
        weights = self.w_up, self.w_down
        formats = self.formats or [w._format for w in weights]
        return list(zip(weights, map(LEAVES.__getitem__, self._names()), formats, strict=True))

    def extra_repr(self) -> str:
        return f"{self.w_up}, {self.activation}, {self.w_down}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantExperts":
        """Moves or repacks the weights, and rounds nothing in them."""
        wanted = fn(torch.empty(0, dtype=self.w_up.dtype, device=self.w_up.device))
        self.w_up, self.w_down = (
            w._repacked(wanted.dtype, wanted.device)
            if wanted.dtype in DTYPE_NAMES and wanted.dtype != w.dtype
            else w.to(wanted.device)
            for w in (self.w_up, self.w_down)
        )
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for w, leaves, format in self.stacks():
            stored = w._checkpoint()
            for name, tensor in zip(_STATE_NAMES, (*stored.tensors(), stored.zero_point), strict=True):
                if tensor is None:
                    continue
                if tensor.numel() == self.num_experts:  # one scale for all of an expert's layers
                    tensor = tensor.reshape(-1, *[1] * max(1, tensor.dim() - 1)).repeat_interleave(len(leaves), 1)
                for expert, whole in enumerate(tensor):
                    for leaf, part in zip(leaves, whole.chunk(len(leaves)), strict=True):
                        part = part.squeeze() if part.dim() == 1 else part
                        if name == "weight_scale" and stored.format.has_block_scales:
                            part = part[:: FORMATS[format].block[0] // stored.format.block[0]]
                        destination[f"{prefix}{expert}.{leaf}.{name}"] = part.clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Reloads in place."""
        known = {prefix + name for name in self._parameters}
        biases = {key: state_dict[key] for key in known if key in state_dict}
        super()._load_from_state_dict(biases, prefix, local_metadata, strict, missing_keys, [], error_msgs)
        for w, leaves, format in self.stacks():
            layers = [[f"{prefix}{expert}.{leaf}." for leaf in leaves] for expert in range(self.num_experts)]
            known |= {layer + name for each in layers for layer in each for name in (*_STATE_NAMES, "input_scale")}
            has = True, True, "global_scale" in w._factors, FORMATS[w._format].has_zero_point
            names = list(compress(_STATE_NAMES, has))
            needed = [layer + name for each in layers for layer in each for name in names]
            if absent := [key for key in needed if key not in state_dict]:
                missing_keys.extend(absent)
                if len(absent) < len(needed):
                    error_msgs.append(f"{prefix[:-1]} loads only as a whole; missing: {', '.join(absent[:3])}")
                continue
            shards: Any = [
                [[state_dict.get(layer + name) for name in _STATE_NAMES] for layer in each] for each in layers
            ]
            try:
                weight, weight_scale, global_scale, zero_point = stack_experts(shards, format)
                w.copy_(weight, weight_scale, global_scale, zero_point=zero_point)
            except (TypeError, ValueError, RuntimeError) as error:
                error_msgs.append(f"{prefix[:-1]}: {error}")
        unexpected_keys.extend(key for key in state_dict if key.startswith(prefix) and key not in known)


class Llama4Experts(QuantExperts):
    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """It is given every token once for each expert, already weighted, and as zeros where that is not chosen."""
        rows = len(hidden_states)
        owners = torch.arange(rows, device=hidden_states.device) // max(rows // self.num_experts, 1)
        ids = owners.where(hidden_states.any(1), -1)[:, None]
        return super().forward(hidden_states, ids, hidden_states.new_ones(rows, 1))
