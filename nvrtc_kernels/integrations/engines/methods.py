"""Quantisation methods, in the protocol that both engines have. Each adapter mixes in its engine's base class."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .engine import Engine, require, wrap
from .fp4 import take_small_calls
from .layers import Experts, Linear
from .policy import ALGORITHMS, EXPERT_ALGORITHMS, MIN_CAPABILITY, input_format, is_native, reason_to_leave

LINEAR_PARAMETERS = "self layer input_size_per_partition output_partition_sizes input_size output_size params_dtype ..."
EXPERT_PARAMETERS = "self layer num_experts hidden_size intermediate_size_per_partition params_dtype ..."


class _Method:
    engine: Engine
    parameter_classes: Any  # the engine's module of them
    ours: Any

    def __init__(self, name: str, algorithm: str, theirs: Callable[[], Any]) -> None:
        self.name, self.algorithm, self.theirs = name, algorithm, theirs

    def _create(self, layer: Any, make: Callable[[], Any], *arguments: Any, **extra: Any) -> None:
        """A rank's shape is first known here, so this is where a layer whose shape has no kernel is handed back."""
        try:
            self.ours = make()
        except ValueError as error:
            self.engine.keeps(self.name, error)
            layer.quant_method = self.theirs()
            layer.quant_method.create_weights(layer, *arguments, **extra)
            return
        inputs = "FP8 activations in large batches" if self.ours.problem.input_format else "16-bit activations"
        self.engine.say(f"serves {self.name} ({self.algorithm}) with {inputs}")
        for name, tensor in self.ours.tensors().items():
            layer.register_parameter(name, self._parameter(name, tensor, extra["weight_loader"]))

    def _options(self) -> tuple[bool, str | None]:
        return self.engine.is_deterministic(), input_format(self.engine, ALGORITHMS[self.algorithm])

    def _parameter(self, name: str, tensor: Tensor, loader: Any) -> Any:
        """Its class tells the engine's loader how to cut and fuse it."""
        classes, common = self.parameter_classes, {"data": tensor, "weight_loader": loader}
        if tensor.dim() == 4:
            return classes.BlockQuantScaleParameter(**common, input_dim=2, output_dim=0)
        if tensor.dtype != torch.float32:
            return classes.ModelWeightParameter(**common, input_dim=tensor.dim() - 1, output_dim=tensor.dim() - 2)
        if name == "weight_scale" and self.ours.per_row:
            return classes.ChannelQuantScaleParameter(**common, output_dim=0)
        return self._scalars(classes.PerTensorScaleParameter(**common))

    def _scalars(self, parameter: Any) -> Any:
        return parameter

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.ours.unpack(layer)


class LinearMethod(_Method):
    ours: Linear

    @classmethod
    def choose(cls, name: str, algorithm: str, group_size: int, theirs: Any, mm_fp4: str) -> Any:
        """Our method, or `theirs`. `mm_fp4` is where the engine's opaque op finds FlashInfer's function."""
        if not (reason := reason_to_leave(cls.engine, algorithm, ALGORITHMS, group_size)):
            return cls(name, algorithm, lambda: theirs)
        cls.engine.keeps(name, reason)
        if algorithm == "NVFP4" and is_native(ALGORITHMS[algorithm]):
            take_small_calls(cls.engine, name, theirs, mm_fp4)
        return theirs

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
        if ALGORITHMS[self.algorithm].format == "fp8_block":
            layer.weight_block_size = [128, 128]
        arguments = self.name, ALGORITHMS[self.algorithm], widths, k, params_dtype, *self._options()
        self._create(layer, lambda: Linear(*arguments), k, widths, input_size, output_size, params_dtype, **extra)

    def process_weights_after_loading(self, layer: Any) -> None:
        is_head = hasattr(layer, "num_embeddings")
        if not (is_head and self.ours.is_unloaded(layer)):  # such a head may yet be given another's weight
            self.ours.pack(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.ours(layer, x, bias)


class ExpertsMethod(_Method):
    ours: Experts
    activation: str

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
        arguments = self.activation, shape, params_dtype, *self._options()
        make = lambda: Experts(self.name, EXPERT_ALGORITHMS[self.algorithm], *arguments)  # noqa: E731
        self._create(layer, make, *shape, params_dtype, **extra)


def hook_configs(
    engine: Engine, configs: list[str], choose: Callable[..., Any], linear_base: str, unquantized: type
) -> None:
    """`choose(original, config, layer, prefix)` picks each layer's method. Other configs get a line in the log."""
    for config in configs:
        require(f"{config}.is_layer_excluded", "self prefix")
        require(f"{config}.get_min_capability")
        wrap(f"{config}.get_quant_method", "self layer prefix", choose)
        require(config).get_min_capability = classmethod(lambda _: MIN_CAPABILITY)
    hooked = tuple(map(require, configs))

    def report(original: Callable[..., None], layer: Any, *arguments: Any, **options: Any) -> None:
        original(layer, *arguments, **options)
        config = layer.quant_config
        if config is not None and not isinstance(config, hooked) and not isinstance(layer.quant_method, unquantized):
            engine.keeps(f"every {config.get_name()} layer", "the plugin serves ModelOpt's NVFP4 and FP8")

    wrap(f"{linear_base}.__init__", "self quant_config ...", report)
