"""Finds a model's config files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import KernelError
from ..jit.files import user_path
from .json_files import field, read_object
from .presets import PRESETS

QUANT_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class Source:
    config: dict[str, Any]
    quant_config: dict[str, Any]  # hf_quant_config.json, or empty
    folder: Path | None = None  # where safetensors files may lie
    doubt: str = ""  # why hf_quant_config.json may exist although it could not be had

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of a config that may describe more."""
        return {**self.config, **field(self.config, "text_config", dict, {})}


def find_source(model: str | os.PathLike[str]) -> Source:
    """A folder, a config file, a preset or a Hub id, tried in that order."""
    name, path = os.fspath(model), user_path(model, "the model")
    if name and os.path.isdir(path):
        return _from_folder(path, None, None)
    if name and os.path.exists(path):
        given = read_object(path)
        is_quant_file = "quantization" in given and "model_type" not in given
        return _from_folder(path.parent, *((None, given) if is_quant_file else (given, None)))
    if name.lower() in PRESETS:
        return Source(PRESETS[name.lower()], {})
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name, re.ASCII) and not name.endswith(".json"):
        return _from_hub(name)
    raise ValueError(f"{name!r} is no folder, file, Hub id (owner/name) or preset ({', '.join(PRESETS)})")


def _from_folder(folder: Path, config: dict[str, Any] | None, quant_config: dict[str, Any] | None) -> Source:
    if config is None:
        if not (folder / "config.json").exists():
            raise ValueError(f"{folder} has no config.json, which gives the model's dimensions")
        config = read_object(folder / "config.json")
    if quant_config is None and (folder / QUANT_FILE).exists():
        quant_config = read_object(folder / QUANT_FILE)
    return Source(config, quant_config or {}, folder)


def _from_hub(repo: str) -> Source:
    """Downloads the two config files and nothing else."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        config_path = hf_hub_download(repo, "config.json")
    except Exception as error:  # the client raises those of whichever HTTP library it uses
        raise KernelError(
            f"{repo} is no local path, and its config.json cannot be had from the Hub: {error}"
        ) from error
    config = read_object(Path(config_path))
    try:
        quant_path = hf_hub_download(repo, QUANT_FILE)
    except Exception as error:
        # Offline or behind a mirror, an absent file looks like a failure. config.json often says it all.
        absent = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        return Source(config, {}, doubt="" if absent else f"its {QUANT_FILE} cannot be had from the Hub ({error})")
    return Source(config, read_object(Path(quant_path)))
