"""nk.QuantLinear."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ...quant.formats import get_format
from ...quant.gated import check_activation
from ...quant.packed import DTYPE_NAMES, PackedWeight, require_matrix
from .op import linear

_STATE_NAMES = ("weight", "weight_scale", "weight_scale_2", "input_scale", "weight_zero_point")


class QuantLinear(nn.Module):
    """nk.linear as a module. Its state_dict has a ModelOpt checkpoint's names and layout."""

    activation: str | None = None  # also for a module that was pickled without one

    def __init__(
        self,
        w: PackedWeight,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        require_matrix(w)
        check_activation(activation, w.gated)
        self.out_features, self.in_features = w.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias must have shape [{self.out_features}], not {list(bias.shape)}")
        self.weight = w
        self.bias: nn.Parameter | None
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))
        self.activation, self.batch_invariant = activation, batch_invariant

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, activation=self.activation, batch_invariant=self.batch_invariant)

    def extra_repr(self) -> str:
        text = f"{self.weight}, bias={self.bias is not None}"
        return f"{text}, activation={self.activation}" if self.activation else text

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantLinear":
        """Every .to(), .half() and .cuda() ends here. They move or repack the weight, and round nothing in it."""
        w = self.weight
        wanted = fn(torch.empty(0, dtype=w.dtype, device=w.device))
        dtype = wanted.dtype if wanted.dtype in DTYPE_NAMES else w.dtype
        if "meta" in (w.device.type, wanted.device.type):
            self.weight = w._unloaded(dtype, wanted.device)
        elif dtype != w.dtype:
            self.weight = w._repacked(dtype, wanted.device)
        else:
            self.weight = w.to(wanted.device)
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        stored = self.weight._checkpoint()
        tensors = *stored.tensors(), self.weight._input_scale(), stored.zero_point
        for name, tensor in zip(_STATE_NAMES, tensors, strict=True):
            if tensor is not None:
                destination[prefix + name] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        w = self.weight
        format = get_format(w._format)
        keys = {name: prefix + name for name in _STATE_NAMES[: 4 + bool(format.with_zero_point)]}
        rest = {key: value for key, value in state_dict.items() if key not in keys.values()}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        # Where activations stay 16-bit, a checkpoint's input_scale has no use.
        has = True, True, "global_scale" in w._factors, w._inputs.has_input_scale, format.has_zero_point
        needed = list(compress(keys.values(), has))
        if absent := [key for key in needed if key not in state_dict]:
            missing_keys.extend(absent)
            if len(absent) < len(needed):
                error_msgs.append(f"{prefix}weight loads only together with its scales; missing: {', '.join(absent)}")
            return
        given: dict[str, Any] = {name: state_dict.get(key) for name, key in keys.items()}
        if w.device.type == "meta" and local_metadata.get("assign_to_params_buffers"):
            w = w._unloaded(w.dtype, given["weight"].device)
        try:
            self.weight = w.copy_(
                given["weight"],
                given["weight_scale"],
                given["weight_scale_2"],
                input_scale=given["input_scale"] if w._inputs.has_input_scale else None,
                zero_point=given.get("weight_zero_point"),
            )
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}weight: {error}")
