"""Each layer gets our quantisation method, or the engine's own and a line in the log that says why."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from ...checkpoints.algorithms import Algorithm
from ...warmup.engine_rule import reason_in_name
from .engine import Engine, require, wrap
from .fp4 import take_small_calls
from .policy import MIN_CAPABILITY, reason_to_leave, situation


@dataclass(frozen=True)
class Site:
    """A layer that an engine is about to give a method."""

    config: Any
    layer: Any
    prefix: str
    is_experts: bool
    method: Any  # that the engine would choose, or None


Reader = Callable[[Site], Algorithm | None]  # None for a layer that is not quantised after all


class Chooser(ABC):
    engine: ClassVar[Engine]
    readers: ClassVar[dict[str, Reader]]  # by "module:class" of the engine's config
    # Those in a model's own package, which are hooked when their first layer is made.
    late_readers: ClassVar[dict[str, Reader]] = {}
    linear_classes: ClassVar[tuple[type, ...]]  # the first is the base of all but the output head
    experts_class: ClassVar[type]
    unquantized: ClassVar[tuple[type, ...]]  # methods
    mm_fp4: ClassVar[str]  # where the engine's opaque op finds FlashInfer's function

    def __init__(self, parts: set[str]) -> None:
        self.parts, self._readers = parts, dict[type, Reader]()

    @abstractmethod
    def reason_in_layer(self, site: Site, algorithm: Algorithm) -> str | None: ...

    @abstractmethod
    def our_method(self, site: Site, algorithm: Algorithm, theirs: Callable[[], Any]) -> Any: ...

    def install(self) -> None:
        """A config of another class gets a line in the log, even a subclass, since it may mean something else."""
        for name, reader in self.readers.items():
            self._hook(name, reader)
        base = self.linear_classes[0]
        wrap(f"{base.__module__}:{base.__name__}.__init__", "self quant_config ...", self._report)

    def _hook(self, name: str, reader: Reader) -> None:
        self._readers[kind := require(name)] = reader
        wrap(f"{name}.get_quant_method", "self layer prefix", partial(self._choose, kind))
        if kind.__name__.startswith("ModelOpt"):
            require(f"{name}.is_layer_excluded", "self prefix")
            kind.get_min_capability = classmethod(lambda _: MIN_CAPABILITY)

    def _report(self, original: Callable[..., None], layer: Any, *arguments: Any, **options: Any) -> None:
        for kind in {type(each) for each in (*arguments, *options.values())} - self._readers.keys():
            if (name := f"{kind.__module__}:{kind.__name__}") in self.late_readers:
                self._hook(name, self.late_readers[name])
        original(layer, *arguments, **options)
        config = layer.quant_config
        is_foreign = config is not None and type(config) not in self._readers
        if is_foreign and not isinstance(layer.quant_method, self.unquantized):
            self.engine.keeps(f"every {config.get_name()} layer", "the plugin does not read that quantisation")

    def _choose(self, kind: type, original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
        theirs, is_experts = partial(original, config, layer, prefix), isinstance(layer, self.experts_class)
        part = "moe" if is_experts else "linear" if isinstance(layer, self.linear_classes) else None
        if type(config) is not kind or part not in self.parts:
            return theirs()
        is_quantised, method = self._ask(original, config, layer, prefix)
        site = Site(config, layer, prefix, is_experts, method)
        if not is_quantised or (algorithm := self._readers[kind](site)) is None:
            return theirs()
        reason = reason_in_name(prefix) or self.reason_in_layer(site, algorithm)
        if not (reason := reason or reason_to_leave(self.engine, algorithm)):
            return self.our_method(site, algorithm, theirs)
        self.engine.keeps(prefix, reason)
        method = theirs()
        if algorithm.format == "nvfp4" and not is_experts and situation(self.engine).is_native(algorithm):
            take_small_calls(self.engine, prefix, method, self.mm_fp4)
        return method

    def _ask(self, original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> tuple[bool, Any]:
        """The engine knows which layers its config covers, under its own names."""
        if hasattr(config, "quantized_layers"):  # it takes a layer whose algorithm it does not know to be unquantised
            return not config.is_layer_excluded(prefix), self._try(original, config, layer, prefix)[1]
        return self._try(original, config, layer, prefix)

    def _try(self, original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> tuple[bool, Any]:
        """Its choice changes only a copy of the layer."""
        twin = copy.copy(layer)
        if hasattr(layer, "moe_config"):
            twin.moe_config = copy.copy(layer.moe_config)
        try:
            method = original(config, twin, prefix)
        except Exception:  # it has no kernel here. If we have none either, it is asked again and raises.
            return True, None
        return method is not None and not isinstance(method, self.unquantized), method
