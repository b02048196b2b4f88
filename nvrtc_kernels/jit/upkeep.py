"""Looking into the caches and removing from the writable one. Only files with an entry's name are ever touched."""

import contextlib
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import KernelError
from . import entry, files, settings

_ABANDONED_SECONDS = 3600  # no write of a temporary file takes this long


@dataclass(frozen=True)
class Stored:
    root: Path
    name: str
    size: int
    used: float  # when it was written or last served, to the hour

    @property
    def path(self) -> Path:
        return self.root / self.name

    def read(self) -> entry.Entry:
        return entry.decode(files.read_regular(self.path, entry.MAX_BYTES), self.name)

    def fault(self) -> OSError | ValueError | None:
        """A ValueError if it is damaged. An OSError if it cannot be read, which says nothing about its contents."""
        try:
            self.read()
        except FileNotFoundError:
            return None  # pruned meanwhile
        except (OSError, ValueError) as error:
            return error
        return None

    def summary(self) -> dict[str, Any]:
        parts = entry.NAME.fullmatch(self.name)
        assert parts
        return parts.groupdict() | {"bytes": self.size, "last_used": int(self.used), "path": str(self.path)}


def _children(folder: Path) -> list[Path]:
    """A folder that cannot be read is not taken for an empty one."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise KernelError(f"cannot read the cache's folder {folder}: {error.strerror}") from error


def scan(roots: Iterable[Path] | None = None) -> list[Stored]:
    """The entries of these caches, or of all in the order of a lookup. Opens none of them."""
    found = []
    for root in dict.fromkeys(settings.caches() if roots is None else roots):
        archs = (folder for folder in _children(root) if folder.name.startswith(("sm_", "compute_")))
        for path in (path for arch in archs for kernel in _children(arch) for path in _children(kernel)):
            name = path.relative_to(root).as_posix()
            with contextlib.suppress(FileNotFoundError):
                if entry.NAME.fullmatch(name):
                    status = path.lstat()
                    found.append(Stored(root, name, status.st_size, status.st_mtime))
    return found


def describe(key: str) -> dict[str, Any]:
    """Everything about the one entry that `key` names: the start of its key, its file name or its path."""
    matches: dict[str, Stored] = {}
    for stored in scan():
        if key and (
            stored.summary()["key"].startswith(key) or key in (stored.path.name, stored.name, str(stored.path))
        ):
            matches.setdefault(stored.name, stored)
    if len(matches) != 1:
        raise KernelError(f"{len(matches) or 'no'} entries match {key!r}; `nvrtc-kernels list` gives the keys")
    (stored,) = matches.values()
    try:
        metadata = stored.read().metadata
    except ValueError as error:
        raise KernelError(f"{stored.path} is damaged: {error}") from error
    return (
        stored.summary()
        | resources(metadata)
        | {"nvrtc": metadata.nvrtc, "options": metadata.options, "source": metadata.source}
    )


def resources(metadata: entry.Metadata) -> dict[str, int | None]:
    """From the assembler's report. PTX has none: the driver assembles it."""

    def reported(pattern: str) -> int | None:
        match = re.search(pattern, metadata.log)
        return int(match[1]) if match else None

    return {
        "threads": metadata.threads,
        "registers": reported(r"Used (\d+) registers"),
        "spill_bytes": reported(r"(\d+) bytes spill stores"),
        "shared_bytes": metadata.shared_bytes + (reported(r"(\d+) bytes smem") or 0),
    }


def choose_to_prune(max_bytes: int | None, max_seconds: float | None) -> list[Stored]:
    """What is older than `max_seconds`, then the least recently used until the rest fits in `max_bytes`."""
    oldest_first = sorted(scan([settings.cache_dir()]), key=lambda stored: stored.used)
    total, now, chosen = sum(stored.size for stored in oldest_first), time.time(), []
    for stored in oldest_first:
        if (max_seconds is not None and now - stored.used > max_seconds) or (
            max_bytes is not None and total > max_bytes
        ):
            chosen.append(stored)
            total -= stored.size
    return chosen


def remove(entries: Sequence[Stored]) -> None:
    """Safe beside running processes, which hold their kernels in memory. Folders and lock files stay for them."""
    folders = {stored.path for stored in entries if stored.path.is_dir() and not stored.path.is_symlink()}
    if full := next(filter(_children, folders), None):
        raise KernelError(f"{full} is a folder with files in it, where an entry belongs. Nothing was removed.")
    for stored in entries:
        stored.path.rmdir() if stored.path in folders else stored.path.unlink(missing_ok=True)
    for path in settings.cache_dir().glob(f"*/*/{files.TEMPORARY_GLOB}"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
