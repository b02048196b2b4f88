"""The layers of a family that has no entry in families.py, from transformers' own modules on the meta device."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

from ..checkpoints.transformers_names import saved_leaves, saved_names
from ..errors import UnsupportedError
from .families import MAX_LAYERS, Config, head_group
from .projections import Group, Projection, Span, column, row
from .usual_names import COLUMNS, ROWS, fused_groups, is_whole

_NOT_ITS_OWN = ("model_type", "quantization_config", "text_config", "vision_config", "audio_config", "auto_map")
_ROUTERS = ("gate", "router", "shared_expert_gate")


def knows(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in CONFIG_MAPPING


class MetaModel:
    """The language model of a config. No code from the checkpoint runs."""

    def __init__(self, values: dict[str, Any]) -> None:
        Config(values).size("num_hidden_layers", most=MAX_LAYERS)
        own = {name: value for name, value in values.items() if name not in _NOT_ITS_OWN}
        try:
            config = AutoConfig.for_model(values["model_type"], **own)
            with torch.device("meta"):
                self._model = AutoModel.from_config(config)
            self._modules = {f"model.{path}": module for path, module in self._model.named_modules() if path}
            self._stored = saved_names(self._model, self._modules)
        except Exception as error:  # a model's own code may raise anything at a value that it does not expect
            raise UnsupportedError(
                f"transformers cannot describe a {values['model_type']} model from this config ({error!r:.200}); "
                "give the quantised checkpoint's folder, or each shape with --shape"
            ) from error
        self.values: dict[str, Any] = config.to_dict() | values  # with the defaults that the file leaves out
        self._plan: dict[str, Any] = config.base_model_tp_plan or {}

    def groups(self, tp: int) -> Iterator[tuple[Group, bool]]:
        """By the checkpoint's names, each with whether it is known how an engine cuts it."""
        for path, module in self._modules.items():
            linears = {leaf: child for leaf, child in module.named_children() if isinstance(child, nn.Linear)}
            if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:
                yield from ((group, True) for group in self._experts(path, module))
            elif linears:
                yield from self._linears(path, module, linears)
        yield head_group(Config(self.values), tp), True

    def _linears(self, path: str, module: nn.Module, linears: dict[str, nn.Linear]) -> Iterator[tuple[Group, bool]]:
        if {"q_proj", "k_proj"} <= linears.keys():  # where V is K, engines still fuse three projections
            linears = {"v_proj": linears["k_proj"]} | linears
        parts, unknown = {}, set()
        for leaf, layer in linears.items():
            stored, _, name = self._stored.get(f"{path}.{leaf}", f"{self._stored[path]}.{leaf}").rpartition(".")
            n, k, cut = layer.out_features, layer.in_features, self._cut(path, leaf, linears)
            heads = linears["k_proj"].out_features // getattr(module, "head_dim", n + 1) if "k_proj" in linears else 0
            if cut == "colwise" and leaf in ("k_proj", "v_proj") and heads and n % heads == 0:
                parts[name] = column(name, k, Span(heads, n // heads, replicable=True))
            elif cut in ("colwise", "rowwise") and leaf not in ("k_proj", "v_proj"):
                parts[name] = column(name, k, Span(n)) if cut == "colwise" else row(name, n, Span(k))
            else:
                parts[name] = Projection(name, n, k, by_default="router" not in path and leaf not in _ROUTERS)
                unknown |= set() if cut == "whole" else {name}
        for group in fused_groups(stored, parts):
            yield group, unknown.isdisjoint(part.name for part in group.parts)

    def _cut(self, path: str, leaf: str, siblings: dict[str, nn.Linear]) -> str:
        """Engines cut the usual names alike in every model, although transformers' own plan may not."""
        if is_whole(path, leaf):
            return "whole"
        if leaf in COLUMNS | ROWS and not ROWS.isdisjoint(siblings):
            return "colwise" if leaf in COLUMNS else "rowwise"
        styles = (style for pattern, style in self._plan.items() if fnmatch(f"{path}.{leaf}", f"model.{pattern}"))
        return str(next(styles, "")).partition("_")[0]

    def _experts(self, path: str, module: Any) -> Iterator[Group]:
        """Some models keep their stacks transposed."""
        gated, hidden = hasattr(module, "gate_up_proj"), self.values["hidden_size"]
        experts, *sizes = module.down_proj.shape
        hidden, width = sizes[::-1] if sizes[1] == hidden else sizes
        usual = ["gate_proj", "up_proj"][not gated :]
        ups = saved_leaves(self._model, f"{path}.{'gate_up_proj' if gated else 'up_proj'}", len(usual)) or usual
        (down,) = saved_leaves(self._model, f"{path}.down_proj", 1) or ["down_proj"]
        stored = self._stored[path]
        yield Group(stored, tuple(column(leaf, hidden, Span(width)) for leaf in ups), "gate_up_proj" * gated, experts)
        yield Group(stored, (row(down, hidden, Span(width)),), "", experts)
