"""Checks the tensors that transformers loads. Ours are checked as they are packed."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from ...checkpoints.headers import PLAIN_DTYPES
from ...checkpoints.stored import StoredModel


def check_stored(stored: StoredModel, key: str, wanted: torch.Tensor) -> None:
    """For a tensor of the files that becomes the model's `wanted`."""
    if key in stored.strays:  # transformers takes whichever copy it reads last
        raise ValueError(f"cannot load {key}: {stored.strays[key]} has a stray copy with other values; remove it")
    dtype = stored.header[key][0]
    if isinstance(wanted, torch.nn.Parameter) and wanted.is_floating_point() and dtype not in PLAIN_DTYPES:
        raise ValueError(f"cannot load {key}: its dtype is {dtype}, and it has no scale")
    stored.refuse_bare_codes(key)


def refuse_missing_tensors(model: Any) -> None:
    """transformers fills them with random values. That can be right for a new task's head, or for an unused tower."""

    def adjust(loading: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(loading)
        needed = {
            id(each)
            for part in (model.base_model.get_decoder(), model.get_output_embeddings())
            if part is not None
            for each in part.parameters()
        }
        parameters = dict(model.named_parameters(remove_duplicate=False))
        missing = sorted(
            key for key in loading.missing_keys if id(parameters.get(key)) in needed and ".pooler." not in f".{key}"
        )
        if missing:
            raise ValueError(f"cannot load the model: the checkpoint has no {_listed(missing)}")
        # Some releases of transformers check no shape in a quantised checkpoint.
        for key in (key for key in shapes if key in parameters and parameters[key].shape != shapes[key]):
            found = list(parameters[key].shape)
            raise ValueError(f"cannot load {key}: its shape is {found}, but the config gives {list(shapes[key])}")

    shapes = {key: parameter.shape for key, parameter in model.named_parameters(remove_duplicate=False)}
    model._adjust_missing_and_unexpected_keys = adjust


def warn_of_non_finite(model: torch.nn.Module) -> None:
    floats = ((name, each) for name, each in model.named_parameters() if each.is_floating_point() and each.numel())
    if names := [name for name, each in floats if not all(bound.isfinite() for bound in each.detach().aminmax())]:
        warnings.warn(f"NaN or infinity in {_listed(names)}", stacklevel=2)


def _listed(names: Iterable[str]) -> str:
    first, *rest = names
    return ", ".join([first, *rest[:3]]) + (f" and {len(rest) - 3} more tensors" if rest[3:] else "")
