"""A checkpoint's quantised layers: checked against its configs, and read one at a time."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..errors import UnsupportedError
from ..quant.formats import FORMATS
from ..quant.shards import naming
from . import unpacking
from .headers import SCALES, Header, quantised_layers, read_header, read_index
from .names import canonical
from .schemes import read_scheme
from .sources import Source
from .stacks import Part, unstacked

# A layer's tensors, as ModelOpt and then as other exporters name them.
_WEIGHTS = ("weight", "weight_packed", "qweight")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
# What only quantised activations and KV caches use.
CALIBRATION: tuple[str, ...] = ("input_scale", "input_global_scale", "input_zero_point", "output_scale")
CALIBRATION += ("q_scale", "k_scale", "v_scale", "k_bias", "v_bias")
# weight, weight_scale, global_scale and zero_point, as pack_weight takes them
Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]


@dataclass(frozen=True)
class StoredLayer:
    name: str
    format: str
    n: int
    k: int


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (first, second)))


class StoredModel:
    """`interleaved` says that the gate's rows and up's take turns in a stack of experts."""

    def __init__(self, files: Iterable[Path], source: Source, interleaved: bool = False) -> None:
        self._paths: dict[str, Path] = {}
        self._files: dict[Path, Any] = {}
        self._parts: dict[str, Part] = {}
        header, self._parts = unstacked(self._read_headers(list(files)), interleaved)
        self.header = header
        self.leaves: dict[str, list[str]] = {}  # each module's tensors
        for key in header:
            module, _, leaf = key.rpartition(".")
            self.leaves.setdefault(module, []).append(leaf)
        scaled = [module for module, leaves in self.leaves.items() if not set(SCALES[:2]).isdisjoint(leaves)]
        try:
            self._scheme = read_scheme(source)
        except UnsupportedError as error:
            first = next(iter([*quantised_layers(header, None), *scaled]), "the checkpoint")
            raise UnsupportedError(f"cannot load {first}: {error}") from error
        self._found = quantised_layers(header, self._scheme)
        # Whatever looks quantised. `describe` tells whether it can be loaded.
        self.names = list(dict.fromkeys([*self._found, *scaled]))

    def _read_headers(self, files: list[Path]) -> Header:
        index, headers = read_index(files[0].parent), {path: read_header(path) for path in files}
        for path, entries in headers.items():
            for key in entries:
                if key not in self._paths or index.get(key) == path.name:
                    self._paths[key] = path
        # Each tensor that lies in several files with different values, and the file whose copy is the stray one.
        self.strays = {
            key: path
            for path, entries in headers.items()
            for key in entries
            if self._paths[key] != path and not _same(self.tensor(key), self._open(path).get_tensor(key))
        }
        for key in (key for key in self.strays if index.get(key) != self._paths[key].name):
            raise ValueError(f"cannot load {key}: {self._paths[key]} and {self.strays[key]} give it different values")
        return {key: headers[path][key] for key, path in self._paths.items()}

    def declared(self, name: str) -> str | None:
        """The format that the configs give a module."""
        return self._scheme.format_of(canonical(name)) if self._scheme else None

    def describe(self, name: str) -> StoredLayer:
        """Refuses a layer whose tensors do not give its exact value."""
        declared = self.declared(name)
        if declared and declared not in FORMATS:
            raise UnsupportedError(f"cannot load {name}: {declared} is not supported")
        if name not in self.leaves:
            raise UnsupportedError(f"cannot load {name}: no supported dialect stacks its experts in this way")
        known: tuple[str, ...] = (*_WEIGHTS, *SCALES, *_GLOBAL_SCALES, *CALIBRATION, "bias")
        if declared and FORMATS[declared].whole_row:
            known = (*_WEIGHTS, *SCALES, *unpacking.LEAVES, *CALIBRATION, "bias")
        if extra := [leaf for leaf in self.leaves[name] if leaf not in known]:
            raise UnsupportedError(f"cannot load {name}: no supported format has a tensor named {extra[0]}")
        for rivals in (_WEIGHTS, SCALES, _GLOBAL_SCALES):
            if (present := [leaf for leaf in rivals if leaf in self.leaves[name]])[1:]:
                raise ValueError(f"cannot load {name}: it has both {' and '.join(present)}, and only one can count")
        if (found := self._found.get(name)) is None:
            raise ValueError(f"cannot load {name}: it has a weight_scale, but no quantised weight")
        if not self._key(name, SCALES):
            leaf = "scales" if "qweight" in self.leaves[name] else "weight_scale"
            raise ValueError(f"cannot load {name}: its {leaf} is missing")
        if found.format == f"{declared}_f32":
            declared = found.format
        if declared and not found.agrees(declared, found.n, found.k):
            raise ValueError(f"cannot load {name}: the config says {declared}, but the tensors are {found.format}")
        if found.format not in FORMATS:
            raise UnsupportedError(f"cannot load {name}: {found.format} is not supported")
        if found.format == "nvfp4" and not self._key(name, _GLOBAL_SCALES):
            raise ValueError(f"cannot load {name}: its global scale ({' or '.join(_GLOBAL_SCALES)}) is missing")
        return StoredLayer(name, declared or found.format, found.n, found.k)

    def read(self, layer: StoredLayer) -> Tensors:
        """On the CPU."""
        if self._scheme and (format := FORMATS[layer.format]).whole_row:
            tensors = {key.rpartition(".")[2]: self.tensor(key) for key in self.weight_keys(layer.name)}
            with naming(f"cannot load {layer.name}"):
                return unpacking.unpack(tensors, self._scheme.dialect, format, layer.n, layer.k)
        weight, scale, factor = (self._key(layer.name, leaves) for leaves in (_WEIGHTS, SCALES, _GLOBAL_SCALES))
        scales = self.tensor(scale)
        if layer.format == "fp8_block" and scales.dim() < 2 and scales.numel() == 1:  # ModelOpt's form of one block
            scales = scales.reshape(1, 1)
        if factor and not self.tensor(factor).is_floating_point():
            raise ValueError(f"cannot load {factor}: its dtype is {self.tensor(factor).dtype}, but a scale is a float")
        if factor and not self.tensor(factor).float().isfinite().all():  # the reciprocal of infinity would pass
            raise ValueError(f"cannot load {factor}: it holds NaN or infinity")
        for key in filter(None, (factor, scale if layer.format.startswith("fp8") else "")):
            values = self.tensor(key).float()
            if values.numel() and ((values < 0).any() or not values.any()):
                warnings.warn(f"{key} is zero or negative, which no calibration gives; is it damaged?", stacklevel=2)
        return self.tensor(weight), scales, self._multiplier(factor) if factor else None, None

    def refuse_bare_codes(self, key: str) -> None:
        """FP8 codes that were widened and lost their scale pass for an unquantised weight, but for their values."""
        name, _, leaf = key.rpartition(".")
        if leaf == "weight" and len(self.header[key][1]) == 2 and (declared := self.declared(name)):
            sample = self.tensor(key).flatten()[:4096].float()
            if (sample.abs() >= 16).any() and torch.equal(sample.to(torch.float8_e4m3fn).float(), sample):
                raise ValueError(f"cannot load {name}: it holds {declared} codes, but its weight_scale is missing")

    def weight_keys(self, name: str) -> list[str]:
        """Of the tensors that give a module's weight."""
        parts = (*_WEIGHTS, *SCALES, *_GLOBAL_SCALES, *unpacking.LEAVES)
        return [f"{name}.{leaf}" for leaf in self.leaves[name] if leaf in parts]

    def calibration(self, name: str) -> dict[str, torch.Tensor]:
        """A module's activation and KV scales, by ModelOpt's names."""
        leaves = (leaf for leaf in self.leaves[name] if leaf in CALIBRATION)
        return {leaf.replace("_global", ""): self._multiplier(f"{name}.{leaf}").clone() for leaf in leaves}

    def tensor(self, key: str) -> torch.Tensor:
        if part := self._parts.get(key):
            return part.of(self.tensor(part.key)).contiguous()
        tensor: torch.Tensor = self._open(self._paths[key]).get_tensor(key)
        return tensor

    def _open(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = safe_open(path, "pt")
        return self._files[path]

    def _multiplier(self, key: str) -> torch.Tensor:
        """compressed-tensors' global scales divide."""
        return self.tensor(key).float().reciprocal().squeeze() if key.endswith("global_scale") else self.tensor(key)

    def _key(self, name: str, leaves: tuple[str, ...]) -> str:
        return next((f"{name}.{leaf}" for leaf in leaves if leaf in self.leaves[name]), "")
