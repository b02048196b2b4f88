"""Program -> image, from disk where it can be and from NVRTC otherwise."""

import contextlib
import hashlib
import json
import os
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..errors import CacheMissError
from . import compiler, entry, settings, stats
from .entry import Entry
from .program import Program
from .render import render

LOCK_SECONDS = 30.0
_unwritable: set[Path] = set()


def obtain(program: Program, *, force: bool = False) -> tuple[Entry, bool]:
    """The program's entry, and whether this call compiled it. `force` ignores what is stored."""
    source = render(program)
    options = compiler.options_for(program.target)
    key = hashlib.sha256(json.dumps([source, options, compiler.NVRTC_MAJOR]).encode()).hexdigest()[:32]
    relative = Path(program.target.compile_arch, program.name, f"{program.label}-{key}.cubin")
    if not force and (found := _find(relative, key)):
        return found, False
    if not settings.jit_allowed():
        raise CacheMissError(f"{relative} is not in the cache, and NVRTC_KERNELS_JIT=0 forbids compiling it")
    path = settings.cache_dir() / relative
    with _lock(path):
        if not force and (found := _find(relative, key)):
            return found, False
        start = time.perf_counter()
        compiled = compiler.compile_source(source, program.name, program.target)
        stats.count(compiles=1, seconds=time.perf_counter() - start)
        metadata = {
            "key": key,
            "source": source,
            "options": options,
            "nvrtc": compiled.nvrtc_version,
            "log": compiled.log,
        }
        made = Entry(metadata, compiled.image)
        _store(path, entry.encode(made))
    return made, True


def _find(relative: Path, key: str) -> Entry | None:
    for root in (settings.cache_dir(), *settings.read_only_caches()):
        with contextlib.suppress(OSError, ValueError):
            found = entry.decode((root / relative).read_bytes())
            if found.metadata.get("key") == key:
                stats.count(disk_hits=1)
                return found
    return None


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Saves duplicate work and nothing else, so any failure to lock just goes on."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS))
        yield


def _store(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if (root := settings.cache_dir()) not in _unwritable:
            _unwritable.add(root)
            warnings.warn(f"cannot write to the kernel cache {root} ({error}); kernels stay in memory", stacklevel=2)
