"""What a save needs besides the model's state_dict, so that it holds all that was loaded, by the same names."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.schemes import WEIGHTS_ALONE
from ...checkpoints.transformers_names import saved_names
from .config import ModelOptConfig
from .layers import algorithms

_IN_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)(\.\w+)?")


@dataclass
class Dequantised:
    """A parameter that no kernel serves. It is saved as the tensors that it came from, unless it has changed."""

    checksum: int
    tensors: dict[str, Tensor]


def checksum(tensor: Tensor) -> int:
    return sum(int(part.view(torch.uint8).sum()) for part in tensor.detach().flatten().split(2**22))


@dataclass
class Saving:
    """Names are the model's, which save_pretrained turns back into the checkpoint's."""

    kept: dict[str, Tensor] = field(default_factory=dict)  # what the model does not use, such as KV scales
    dequantised: dict[str, Dequantised] = field(default_factory=dict)
    # By module, what the checkpoint calls an expert's gate_proj, up_proj and down_proj.
    leaves: dict[str, dict[str, str]] = field(default_factory=dict)

    def state_dict(self, model: nn.Module) -> dict[str, Tensor]:
        state = self.kept | model.state_dict()
        for name, each in self.dequantised.items():
            if name in state and checksum(state[name]) == each.checksum:
                del state[name]
                state |= each.tensors
        return {self._with_own_leaf(name): tensor for name, tensor in state.items()}

    def config(self, model: nn.Module, weights_alone: bool, others: dict[str, Any]) -> ModelOptConfig:
        """Lists our layers by their names in the files."""
        found = {self._with_own_leaf(path): each for path, each in algorithms(model, self.kept).items()}
        names = saved_names(model, found)
        layers = {names[path]: {"quant_algo": algorithm} for path, algorithm in found.items()}
        own = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return ModelOptConfig(**others | own | ({WEIGHTS_ALONE: True} if weights_alone else {}))

    def _with_own_leaf(self, name: str) -> str:
        match = _IN_EXPERT.fullmatch(name) if self.leaves else None
        if match and (leaf := self.leaves.get(match[1], {}).get(match[3])):
            return f"{match[1]}.{match[2]}.{leaf}{match[4] or ''}"
        return name
