"""What can be done to a loaded model."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.names import Rules, canonical
from ...checkpoints.schemes import MODELOPT_FORMATS, quantises_activations
from ...checkpoints.sources import Source
from ...checkpoints.stacks import LEAVES
from ...checkpoints.transformers_names import saved_leaves
from ...errors import UnsupportedError
from ...ops.linear.module import QuantLinear
from ...quant.formats import check_shape, get_format
from ...quant.packed import DTYPE_NAMES, PackedWeight, pack_weight
from ...quant.quantize import quantize
from ...quant.shards import fuse_shards, halves_apart
from . import experts
from .attention import INVARIANT
from .config import ModelOptConfig
from .experts import QuantExperts, function_of, is_experts
from .layers import install, is_linear, untie
from .quantizer import ModelOptQuantizer
from .saving import Saving
from .step import take_modules

# Small layers that steer the others, and so stay exact.
_ROUTERS = ("gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "dt_proj")


def quantize_model(model: Any, format: str | Mapping[str, str] = "nvfp4", *, exclude: Iterable[str] = ()) -> Any:
    """Quantises a bf16 or fp16 model's linear layers and experts in place, one at a time, and returns the model.

    One format covers all but the output head, routers and vision towers. A mapping gives formats by layer name or
    pattern, and covers just those. `exclude` lists names or patterns that stay as they are.
    """
    if getattr(model, "hf_quantizer", None) is not None and not isinstance(model.hf_quantizer, ModelOptQuantizer):
        raise ValueError("the model is already quantised by another library")
    chosen = _choose(model, format, [exclude] if isinstance(exclude, str) else exclude)
    left = {}
    for path, name in chosen.items():
        if reason := _why_not(path, model.get_submodule(path), name, model.dtype):
            left[path] = reason
    if len(left) == len(chosen):
        raise ValueError("no layer to quantise" + "".join(f"; {path}: {why}" for path, why in list(left.items())[:3]))
    quantizer = getattr(model, "hf_quantizer", None) or ModelOptQuantizer(ModelOptConfig())
    for path, name in chosen.items():
        if path not in left:
            untie(model, path)
            _note_leaves(model, path, quantizer.saving)
            install(model, path, _quantized(model.get_submodule(path), name))
    take_modules(model)
    if left:
        path, reason = next(iter(left.items()))
        warnings.warn(f"{len(left)} layers stay unquantised, such as {path}: {reason}", stacklevel=2)
    before = quantizer.quantization_config.to_dict()
    weights_alone = not quantises_activations(Source({"quantization_config": before}, {}))
    others = {key: value for key, value in before.items() if key.startswith("kv_cache") or key == "producer"}
    quantizer.quantization_config = quantizer.saving.config(model, weights_alone, others)
    model.config.quantization_config = quantizer.quantization_config
    model.hf_quantizer, model.is_quantized = quantizer, True
    model.quantization_method = quantizer.quantization_config.quant_method
    return model


def set_batch_invariant(model: nn.Module, enabled: bool = True) -> None:
    """Our linear layers and experts then give a token the same bits in any batch, and our attention never splits."""
    for module in model.modules():
        if isinstance(module, QuantLinear | QuantExperts):
            module.batch_invariant = bool(enabled)
        elif hasattr(module, "is_causal"):
            setattr(module, INVARIANT, bool(enabled))


def _choose(model: Any, format: str | Mapping[str, str], exclude: Iterable[str]) -> dict[str, str]:
    candidates = [path for path, module in model.named_modules() if is_linear(module) or is_experts(module)]

    def matches(pattern: str) -> list[str]:
        rules = Rules({pattern: True})
        if not (found := [path for path in candidates if rules.get(canonical(path))]):
            raise ValueError(f"{pattern!r} matches no unquantised linear layer or experts of this model")
        return found

    if isinstance(format, Mapping):
        for pattern in format:
            matches(pattern)
        listed = Rules({pattern: _savable(name) for pattern, name in format.items()})
        chosen = {path: name for path in candidates if (name := listed.get(canonical(path)))}
    else:
        head, name = model.get_output_embeddings(), _savable(format)
        chosen = {
            path: name
            for path in candidates
            if model.get_submodule(path) is not head
            and not any(part in _ROUTERS or part.startswith(("visual", "vision")) for part in path.split("."))
        }
    excluded = {path for pattern in exclude for path in matches(pattern)}
    return {path: name for path, name in chosen.items() if path not in excluded}


def _note_leaves(model: Any, path: str, saving: Saving) -> None:
    """Experts keep the names that the unquantised model is saved with, such as Mixtral's w1, w2 and w3."""
    for stack, leaves in LEAVES.items():
        if hasattr(model.get_submodule(path), stack):
            theirs = saved_leaves(model, f"{path}.{stack}", len(leaves))
            saving.leaves[path] = dict(zip(leaves, theirs, strict=False)) | saving.leaves.get(path, {})


def _savable(format: str) -> str:
    """The model becomes a ModelOpt checkpoint, which must have an algorithm for the format."""
    if get_format(format).name not in MODELOPT_FORMATS:
        raise UnsupportedError(
            f"quantize_model writes ModelOpt's formats ({', '.join(MODELOPT_FORMATS)}), not {format}"
        )
    return format


def _weights(module: Any) -> list[Tensor]:
    return [getattr(module, name) for name in (["weight"] if is_linear(module) else experts.stacks_of(module))]


def _why_not(path: str, module: Any, format: str, dtype: torch.dtype) -> str | None:
    """Raises for what the caller must mend, before any layer has changed."""
    if not is_linear(module) and not function_of(module):
        return f"no kernel serves a {type(module).__name__}"
    for weight in _weights(module):
        if weight.dtype != dtype:
            return f"the model keeps it in {weight.dtype}"
        if dtype not in DTYPE_NAMES:
            raise TypeError(f"{path} is {weight.dtype}; load the model with dtype=torch.bfloat16 or torch.float16")
        if weight.device.type not in ("cpu", "cuda") or type(weight) is not nn.Parameter:
            raise ValueError(f"{path} is offloaded or sharded, so it cannot be quantised in place")
        if not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise ValueError(f"{path} holds NaN or infinity")
        try:
            n, k = (weight.mT if experts.is_transposed(module) else weight).shape[-2:]
            check_shape(n, k, get_format(format))
        except ValueError as error:
            return str(error)
    if hasattr(module, "gate_up_proj") and experts.gate_splits_a_block(k, format):
        return "its gate rows end inside a scale block"
    return None


def _quantized(module: Any, format: str) -> nn.Module:
    def pack(weight: Tensor, is_gated: bool = False) -> PackedWeight:
        weight = weight.mT if experts.is_transposed(module) else weight
        weight = halves_apart(weight) if is_gated and experts.is_interleaved(module) else weight
        if is_gated and format == "fp8_block":  # a save has blocks for each half
            tensors = fuse_shards([quantize(half, format) for half in weight.chunk(2, 1)], format)
        else:
            tensors = quantize(weight, format, per_row=format == "fp8")
        return pack_weight(*tensors, format, dtype=weight.dtype)

    if is_linear(module):
        return QuantLinear(pack(module.weight), module.bias)
    up, down = _weights(module)
    return experts.replace_experts(module, pack(up, hasattr(module, "gate_up_proj")), pack(down), [format] * 2)
