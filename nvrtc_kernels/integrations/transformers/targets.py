"""Which module of a transformers model each quantised layer of a checkpoint belongs to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ...checkpoints.stacks import LEAVES
from ...checkpoints.stored import StoredLayer, StoredModel
from ...checkpoints.transformers_names import Names
from ...errors import UnsupportedError
from .experts import is_transposed

_EXPERT = re.compile(r"(.+)\.(\d+)\.([^.]+)")
_STACKING = {"MergeModulelist", "Concatenate"}


@dataclass
class Target:
    """A module, and the checkpoint's layers for each of its weights."""

    path: str
    stem: str  # what transformers' loader calls its tensors
    module: nn.Module
    # By parameter, then by expert, the layers whose rows follow each other. An ordinary layer is one expert of one.
    names: dict[str, list[list[str]]] = field(default_factory=dict)
    layers: dict[str, StoredLayer] = field(default_factory=dict)  # those of them that are quantised
    tied: bool = False  # whether another module has the same weight, which the checkpoint stores once

    def paths(self) -> dict[str, str]:
        """Each quantised layer's name in the checkpoint, by its name in the model's state_dict."""
        found: dict[str, str] = {}
        for parameter, experts in self.names.items():
            for expert, parts in enumerate(experts):
                paths = [f"{self.path}.{expert}.{leaf}" for leaf in LEAVES.get(parameter, ())] or [self.path]
                found |= {path: name for path, name in zip(paths, parts, strict=False) if name in self.layers}
        return found


def find_targets(model: Any, stored: StoredModel, names: Names) -> list[Target]:
    """Leaves out the layers that this model class has no module for, such as a multi-token prediction head."""
    targets = dict[str, Target]()
    for name in stored.names:
        key = f"{name}.weight" if name in stored.leaves else name
        renamed, converter = names.converted(key)
        home, loaded_as = names.home(renamed, *_stacks_for(renamed), key)
        if not home:
            continue
        path, _, parameter = home.rpartition(".")
        if path not in targets:
            targets[path] = Target(path, loaded_as.rpartition(".")[0], model.get_submodule(path))
        target = targets[path]
        target.layers[name] = stored.describe(name)
        if parameter not in target.names:
            target.names[parameter] = _sources(name, parameter, names.tensors[home].shape, converter)
    for target in targets.values():
        _check_shapes(target, stored)
    return [*targets.values(), *_tied_to(targets, model, stored, names)]


def _tied_to(targets: dict[str, Target], model: Any, stored: StoredModel, names: Names) -> list[Target]:
    """The modules that have no weight in the checkpoint, because they share a quantised one."""
    ties = [(one, other) for pair in model.all_tied_weights_keys.items() for one, other in (pair, pair[::-1])]
    ties = [(targets[path], other) for one, other in ties if (path := one.removesuffix(".weight")) in targets]
    present = {names.home(names.renamed(key), key)[0] for key in stored.header} if ties else set()
    found = []
    for target, other in ties:
        if other not in present and (path := other.removesuffix(".weight")) not in targets:
            target.tied = True
            found.append(replace(target, path=path, module=model.get_submodule(path)))
    return found


def _stacks_for(key: str) -> list[str]:
    """Where an expert's layer goes if the model's own conversions do not say. ModelOpt names all experts alike."""
    match = _EXPERT.fullmatch(key.removesuffix(".weight"))
    return [f"{match[1]}.{stack}" for stack, leaves in LEAVES.items() if match[3] in leaves] if match else []


def _sources(name: str, parameter: str, shape: Sequence[int], converter: Any) -> list[list[str]]:
    if converter is None and len(shape) == 2:
        return [[name]]
    steps = {type(operation).__name__ for operation in converter.operations} if converter else set()
    if not (match := _EXPERT.fullmatch(name)) or not steps <= _STACKING or len(shape) != 3:
        raise UnsupportedError(f"cannot load {name}: transformers rearranges this weight as it loads")
    leaves = [re.findall(r"\w+", each)[-2] for each in converter.source_patterns] if converter else LEAVES[parameter]
    return [[f"{match[1]}.{expert}.{leaf}" for leaf in leaves] for expert in range(shape[0])]


def _check_shapes(target: Target, stored: StoredModel) -> None:
    unplaced, module = dict(target.layers), target.module
    for parameter, experts in target.names.items():
        n, k = getattr(module, parameter).shape[-2:][:: -1 if is_transposed(module) else 1]
        wanted = [n // len(experts[0]), k]
        for name in (name for parts in experts for name in parts):
            if name not in target.layers and f"{name}.weight" not in stored.header:
                lacks = f"weight for {name}" if name in stored.leaves else name
                raise ValueError(f"cannot load {target.path}: the checkpoint has no {lacks}")
            if (layer := unplaced.pop(name, None)) and [layer.n, layer.k] != wanted:
                raise ValueError(
                    f"cannot load {name}: its shape is {[layer.n, layer.k]}, but the config gives {wanted}"
                )
    if unplaced:
        raise ValueError(f"cannot load {next(iter(unplaced))}: the config gives {target.path} fewer experts")
