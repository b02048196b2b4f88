"""Quantisation methods, in the protocol that both engines have. Each adapter mixes in its engine's base class."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...checkpoints.algorithms import GPTQ_V1, GPTQ_V2, MODELOPT, TRANSPOSED, Algorithm
from .engine import Engine
from .layers import Experts, Function, Linear
from .policy import situation
from .tensors import Slot
from .weights import Weight

LINEAR_PARAMETERS = "self layer input_size_per_partition output_partition_sizes input_size output_size params_dtype ..."
EXPERT_PARAMETERS = "self layer num_experts hidden_size intermediate_size_per_partition params_dtype ..."


class _Method:
    engine: Engine
    parameter_classes: Any  # the engine's module of them
    ours: Any

    def __init__(self, name: str, algorithm: Algorithm, config: Any, theirs: Callable[[], Any]) -> None:
        self.name, self.algorithm, self.quant_config, self.theirs = name, algorithm, config, theirs

    def _create(self, layer: Any, make: Callable[[], Any], *arguments: Any, **extra: Any) -> bool:
        """A rank's shape is first known here, so this is where a layer whose shape has no kernel is handed back."""
        try:
            self.ours = make()
        except ValueError as error:
            self.engine.keeps(self.name, error)
            layer.quant_method = self.theirs()
            layer.quant_method.create_weights(layer, *arguments, **extra)
            return False
        inputs = "FP8 activations in large batches" if self.ours.problem.input_format else "16-bit activations"
        self.engine.say(f"serves {self.name} ({self.algorithm.dialect} {self.algorithm.format}) with {inputs}")
        slots = {each.prefix + slot.name: (each, slot) for each in self.ours.weights for slot in each.slots}
        loader = _clearing(extra["weight_loader"]) if getattr(self.ours, "is_padded", False) else extra["weight_loader"]
        for name, tensor in self.ours.tensors().items():
            if name in slots:
                parameter = self._parameter(*slots[name], tensor, loader)
            else:
                parameter = self.parameter_classes.BasevLLMParameter(data=tensor, weight_loader=loader)
            layer.register_parameter(name, parameter)
        for each in self.ours.weights if self.algorithm.dialect in (GPTQ_V1, GPTQ_V2) else ():
            place = self.parameter_classes.BasevLLMParameter(data=torch.empty(0), weight_loader=_check_order)
            layer.register_parameter(f"{each.prefix}g_idx", place)
        return True

    def _options(self) -> tuple[bool, str | None]:
        now = situation(self.engine)
        return now.is_deterministic, now.input_format(self.algorithm)

    def _parameter(self, weight: Weight, slot: Slot, tensor: Tensor, loader: Any) -> Any:
        """Its class tells the engine's loader how to cut and fuse it."""
        classes, is_block = self.parameter_classes, slot.role == "scales" and weight.format.has_block_scales
        if is_block or (slot.role == "scales" and slot.dtype == torch.uint8):
            loader = _adapting(loader, functools.partial(weight.adapt, slot))
        given: dict[str, Any] = {"data": tensor, "weight_loader": loader}
        if slot.per_shard:
            return self._scalars(classes.PerTensorScaleParameter(**given))
        if slot.n_axis is None:
            return classes.BasevLLMParameter(**given)
        given["output_dim"] = len(weight.stack) + slot.n_axis
        if is_packed := slot.rows_per_item > 1:
            given |= {"packed_dim": given["output_dim"], "packed_factor": slot.rows_per_item}
        if slot.k_axis is None:
            return (classes.PackedColumnParameter if is_packed else classes.ChannelQuantScaleParameter)(**given)
        kind = classes.BlockQuantScaleParameter if is_block else classes.ModelWeightParameter
        return (classes.PackedvLLMParameter if is_packed else kind)(**given, input_dim=len(weight.stack) + slot.k_axis)

    def _scalars(self, parameter: Any) -> Any:
        return parameter

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.ours.unpack(layer)


def _check_order(param: Tensor, loaded_weight: Tensor, *_: Any, **__: Any) -> bool:
    if (loaded_weight.diff() < 0).any():
        raise ValueError("a g_idx of the checkpoint is in GPTQ's act-order, although its config has no desc_act")
    return True


def _clearing(loader: Callable[..., Any]) -> Callable[..., Any]:
    """For a tensor that arrives at once and leaves padding, where vLLM's reload has uninitialised memory."""

    @functools.wraps(loader)
    def load(param: Tensor, loaded_weight: Tensor, *arguments: Any, **options: Any) -> Any:
        if loaded_weight.dim() == param.dim():
            param.data.zero_()
        return loader(param, loaded_weight, *arguments, **options)

    return load


def _adapting(loader: Callable[..., Any], adapt: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    @functools.wraps(loader)
    def load(param: Tensor, loaded_weight: Tensor, *arguments: Any, **options: Any) -> Any:
        return loader(param, adapt(loaded_weight), *arguments, **options)

    return load


class LinearMethod(_Method):
    ours: Linear

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        k, widths = input_size_per_partition, output_partition_sizes
        layer.logical_widths, layer.input_size_per_partition, layer.output_size_per_partition = widths, k, sum(widths)
        ranks = -(-output_size // sum(widths)), input_size // k
        make = lambda: Linear(self.name, self.algorithm, widths, k, params_dtype, *self._options(), ranks)  # noqa: E731
        if self._create(layer, make, k, widths, input_size, output_size, params_dtype, **extra):
            format = self.ours.weight.format
            self._note_blocks(layer, list(format.block) if format.has_block_scales else None)

    def _note_blocks(self, layer: Any, block: list[int] | None) -> None:
        self.weight_block_size = layer.weight_block_size = block

    def process_weights_after_loading(self, layer: Any) -> None:
        is_head = hasattr(layer, "num_embeddings")
        if not (is_head and self.ours.is_unloaded(layer)):  # such a head may yet be given another's weight
            self.ours.pack(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.ours(layer, x, bias)


class ExpertsMethod(_Method):
    ours: Experts
    function: Function
    ranks: int  # that share each expert's width

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        shape = num_experts, hidden_size, intermediate_size_per_partition
        arguments = self.function, shape, params_dtype, *self._options(), self.ranks
        self._create(layer, lambda: Experts(self.name, self.algorithm, *arguments), *shape, params_dtype, **extra)

    def _parameter(self, weight: Weight, slot: Slot, tensor: Tensor, loader: Any) -> Any:
        """The experts' loaders go by these attributes, not by the class."""
        parameter = super()._parameter(weight, slot, tensor, loader)
        grouped = "group" if weight.format.whole_row else "block"
        parameter.quant_method = "tensor" if slot.per_shard else "channel" if slot.k_axis is None else grouped
        parameter.is_transposed = self.algorithm.dialect in TRANSPOSED
        return parameter


def has_modelopt_loader(algorithm: Algorithm) -> bool:
    """The engines' loaders have a branch for ModelOpt's experts, which knows only NVFP4 and FP8 per tensor."""
    return algorithm.dialect == MODELOPT and algorithm.format in ("nvfp4", "fp8") and not algorithm.per_row
