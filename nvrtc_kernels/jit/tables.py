"""The tuning tables in the caches: finding the one for a GPU, and adding to it."""

import os
import re
import uuid
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ..errors import KernelError
from . import driver, files, settings
from .cache import LOCK_SECONDS
from .table import MAX_BYTES, Table, decode, encode
from .target import Target


def read(path: Path) -> Table:
    try:
        return decode(files.read_regular(path, MAX_BYTES))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the tuning table {path}: {getattr(error, 'strerror', error)}") from error


def merged(tables: Iterable[Table]) -> list[Table]:
    """One for each model of GPU. Where two have a layer, the later one's counts."""
    models: dict[tuple[str, Target], Table] = {}
    for table in tables:
        model = table.gpu, table.target
        models[model] = models[model].updated(table) if model in models else table
    return list(models.values())


def scan(roots: Iterable[Path] | None = None) -> tuple[list[Table], list[str]]:
    """The tables of these caches or of all, and why other files were ignored. Earlier caches overrule later ones."""
    found, faults = [], []
    for root in reversed(dict.fromkeys(settings.caches() if roots is None else roots)):
        try:
            paths = sorted((root / "tuned").iterdir()) if os.path.isdir(root / "tuned") else []
        except OSError as error:
            paths = []
            faults.append(f"cannot read the tuning tables in {root / 'tuned'}: {error.strerror}")
        here = {}
        for path in (path for path in paths if path.suffix == ".json" and not path.name.startswith(".")):
            try:
                here[path] = read(path)
            except ValueError as error:
                faults.append(str(error))
        # store() writes only the file of a table's own name, so that one overrules copies.
        found += [table for _, table in sorted(here.items(), key=lambda item: item[0] == root / item[1].name)]
    return merged(found), faults


@cache
def _read_once(*roots: Path) -> list[Table]:
    """So that a process's results do not change while another one tunes."""
    tables, faults = scan(roots)
    for fault in faults:
        warnings.warn(f"{fault}. It is ignored.", RuntimeWarning, stacklevel=2)
    return tables


def in_use(gpu: int | str, target: Target) -> Table | None:
    """What this process plans with."""
    return for_gpu(_read_once(*settings.caches()), gpu, target) if settings.tuned() else None


def for_gpu(tables: Iterable[Table], gpu: int | str, target: Target) -> Table | None:
    """For a device, or for a GPU that is named as in `target.GPUS`."""
    for table in tables:
        if table.target == target and (
            table.gpu == driver.device_name(gpu) if isinstance(gpu, int) else _letters(gpu) in _letters(table.gpu)
        ):
            return table
    return None


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def store(table: Table) -> Path:
    """Adds its layers to the writable cache's table for that GPU. A file that cannot be read is kept beside it."""
    root = settings.cache_dir()
    try:
        path = files.make_folders(root, table.name)
        with files.best_effort_lock(path.with_suffix(".lock"), LOCK_SECONDS):
            try:
                table = read(path).updated(table) if os.path.lexists(path) else table
            except ValueError as error:
                aside = path.rename(path.with_suffix(f".{uuid.uuid4().hex[:8]}.unreadable"))
                warnings.warn(f"{error}. It was moved to {aside}.", RuntimeWarning, stacklevel=2)
            files.write_atomically(path, encode(table))
    except OSError as error:
        raise KernelError(files.why_unwritable(root, error)) from error
    return path
