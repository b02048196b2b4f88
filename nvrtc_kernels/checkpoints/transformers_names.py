"""Between a checkpoint's names and a transformers model's, which converts them as it loads and saves."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion


class Names:
    """What the model calls a checkpoint's tensors."""

    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._base = f"{model.base_model_prefix}."
        self.tensors = dict(model.state_dict(keep_vars=True))

    def converted(self, key: str) -> tuple[str, Any]:
        """Also gives the converter that stacks or rearranges the tensor, if there is one."""
        name, pattern = rename_source_key(key, self._renamings, self._converters)
        return name, self._by_pattern.get(pattern or "")

    def renamed(self, key: str) -> str:
        """The name that saving turns back into `key`."""
        name: str = rename_source_key(key, self._renamings, [])[0]
        return name

    def home(self, *names: str) -> tuple[str, str]:
        """The model's tensor for the first of these names that has one, and that name; or two empty strings."""
        spellings = (
            (each, name) for name in names for each in (name, name.removeprefix(self._base), self._base + name)
        )
        return next((each for each in spellings if each[0] in self.tensors), ("", ""))


def saved_names(model: Any, paths: Iterable[str]) -> dict[str, str]:
    """What save_pretrained calls these modules."""
    paths = list(paths)
    saved = revert_weight_conversion(model, {f"{path}.probe": torch.tensor(at) for at, path in enumerate(paths)})
    return {paths[int(at)]: name.removesuffix(".probe") for name, at in saved.items()}


def saved_leaves(model: Any, stack: str, count: int) -> list[str]:
    """What save_pretrained calls the `count` layers of an expert in an unquantised stack, if it saves them apart."""
    saved = revert_weight_conversion(model, {stack: torch.arange(count).view(1, count, 1)})
    apart = len(saved) == count and all(name.split(".")[-3:-2] == ["0"] for name in saved)
    return [name.split(".")[-2] for name in sorted(saved, key=lambda name: int(saved[name]))] if apart else []
