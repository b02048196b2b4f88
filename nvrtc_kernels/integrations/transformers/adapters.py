"""PEFT's LoRA adapters on our linear layers, for inference. Importing this module needs PEFT."""

from typing import Any

from peft.tuners import lora

from ...errors import UnsupportedError
from ...ops.linear.module import QuantLinear


class AdaptedLinear(lora.Linear):  # type: ignore[misc]
    def __init__(self, base_layer: Any, *args: Any, **options: Any) -> None:
        config = options["config"]
        if config.use_dora:
            raise UnsupportedError("DoRA reads the layer's dense weight, which a quantised layer does not have")
        super().__init__(base_layer, *args, **options)

    def merge(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError("an adapter cannot be merged into a quantised weight; merge it before quantising")


def teach_peft() -> None:
    """PEFT takes further kinds of layer from each adapter's config, and has no place to register one for all."""
    create = lora.LoraModel._create_new_module

    def create_new_module(config: Any, adapter_name: str, target: Any, **options: Any) -> Any:
        if isinstance(target, QuantLinear) and QuantLinear not in (config._custom_modules or {}):
            config._register_custom_module({QuantLinear: AdaptedLinear})
        return create(config, adapter_name, target, **options)

    lora.LoraModel._create_new_module = staticmethod(create_new_module)
