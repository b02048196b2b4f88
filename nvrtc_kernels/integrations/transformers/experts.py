"""nk.moe in place of a transformers experts module."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.stored import Tensors
from ...ops.moe.op import moe
from ...quant.autocast import without_autocast
from ...quant.checkpoint import parse
from ...quant.formats import FORMATS
from ...quant.formats.parts import block_grid
from ...quant.packed import DTYPE_NAMES, PackedWeight

# The layers of one expert that each of transformers' stacked parameters holds, by ModelOpt's names.
LEAVES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_STATE_NAMES = ("weight", "weight_scale", "weight_scale_2", "weight_zero_point")


def activation_of(module: Any) -> str | None:
    """nk.moe's name for what a transformers experts module computes, if it has one."""
    if not hasattr(module, "has_gate") or module.is_transposed or not getattr(module, "is_concatenated", True):
        return None
    stacks = {name for name in LEAVES if hasattr(module, name)}
    if stacks != {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}:
        return None
    if dict(module.named_parameters()).keys() - stacks or getattr(module, "has_post_expert_norm", False):
        return None
    # Tried, not looked up: some models clamp or shift inside a function of their own.
    gate = torch.tensor([[-300.0, -2, -0.5, 0.5, 2, 300]], device="cpu")
    if module.has_gate:
        found, wanted = module._apply_gate(torch.cat([gate, -gate], 1)), nn.functional.silu(gate) * -gate
    else:
        found, wanted = module.act_fn(gate), gate.relu().square()
    return ("swiglu" if module.has_gate else "relu2") if torch.allclose(found, wanted) else None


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

    if FORMATS[format].has_block_scales:
        scales = tuple(scale.reshape(block_grid(n, k, FORMATS[format].block)) for scale in scales)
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

    def __init__(self, w_up: PackedWeight, w_down: PackedWeight, activation: str) -> None:
        super().__init__()
        self.w_up, self.w_down, self.activation = w_up, w_down, activation
        self.num_experts = w_up.shape[0]
        self.batch_invariant = False

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routes = top_k_index, top_k_weights
        return moe(
            hidden_states,
            self.w_up,
            self.w_down,
            *routes,
            activation=self.activation,
            batch_invariant=self.batch_invariant,
        )

    def stacks(self) -> list[tuple[PackedWeight, tuple[str, ...]]]:
        up = "gate_up_proj" if self.activation == "swiglu" else "up_proj"
        return [(self.w_up, LEAVES[up]), (self.w_down, LEAVES["down_proj"])]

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
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for w, leaves in self.stacks():
            stored = w._checkpoint()
            for name, tensor in zip(_STATE_NAMES, (*stored.tensors(), stored.zero_point), strict=True):
                if tensor is None:
                    continue
                if tensor.numel() == self.num_experts:  # one scale for all of an expert's layers
                    tensor = tensor.reshape(-1, *[1] * max(1, tensor.dim() - 1)).repeat_interleave(len(leaves), 1)
                for expert, whole in enumerate(tensor):
                    for leaf, part in zip(leaves, whole.chunk(len(leaves)), strict=True):
                        part = part.squeeze() if part.dim() == 1 else part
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
        known = set()
        for w, leaves in self.stacks():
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
                weight, weight_scale, global_scale, zero_point = stack_experts(shards, w._format)
                w.copy_(weight, weight_scale, global_scale, zero_point=zero_point)
            except (TypeError, ValueError, RuntimeError) as error:
                error_msgs.append(f"{prefix[:-1]}: {error}")
        unexpected_keys.extend(key for key in state_dict if key.startswith(prefix) and key not in known)
