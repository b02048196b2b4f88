"""Putting our modules into a transformers model."""

import functools
from collections.abc import Container
from typing import Any, TypeGuard

from torch import nn
from transformers import PreTrainedModel

from ...ops.linear.module import QuantLinear
from ...quant.packed import PackedWeight
from .config import algorithm_of
from .experts import QuantExperts


def is_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Not a subclass that computes something else, as some routers are."""
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def install(model: nn.Module, path: str, module: nn.Module) -> None:
    old = model.get_submodule(path)
    model.set_submodule(path, module.train(old.training))
    if module is not old and (hook := getattr(old, "_hf_hook", None)):  # it brings inputs to the module's device
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(module, hook)


def untie(model: Any, path: str, *, for_good: bool = True) -> None:
    """A quantised layer has a weight of its own."""
    tied = model.all_tied_weights_keys
    for key in [key for key, source in tied.items() if f"{path}.weight" in (key, source)]:
        del tied[key]
        if for_good:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def count_packed_weights() -> None:
    """get_memory_footprint() counts parameters and buffers, and a packed weight is neither."""
    count = PreTrainedModel.get_memory_footprint

    @functools.wraps(count)
    def get_memory_footprint(model: Any, *args: Any, **options: Any) -> Any:
        packed = {id(w): w for each in model.modules() for w in vars(each).values() if isinstance(w, PackedWeight)}
        return count(model, *args, **options) + sum(w.nbytes for w in packed.values())

    PreTrainedModel.get_memory_footprint = get_memory_footprint  # type: ignore[assignment, method-assign]


def algorithms(model: nn.Module, calibration: Container[str]) -> dict[str, str]:
    """ModelOpt's name for the format of each of our layers."""

    def algorithm(w: PackedWeight, layer: str, layers: int = 1, format: str = "") -> str:
        per_row = w.format == "fp8" and w._factors["weight_scale"].numel() > layers
        return algorithm_of(format or w.format, per_row, f"{layer}.input_scale" in calibration)

    found = {}
    for path, module in model.named_modules():
        if isinstance(module, QuantLinear):
            found[path] = algorithm(module.weight, path)
        elif isinstance(module, QuantExperts):
            experts = {
                f"{path}.{expert}.{leaf}": algorithm(w, f"{path}.0.{leaf}", module.num_experts * len(leaves), format)
                for w, leaves, format in module.stacks()
                for leaf in leaves
                for expert in range(module.num_experts)
            }
            found |= dict.fromkeys([path], *set(experts.values())) if len(set(experts.values())) == 1 else experts
    return found
