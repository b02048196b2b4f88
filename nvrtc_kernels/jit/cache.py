"""Program -> image, from disk where it can be and from NVRTC otherwise."""

import contextlib
import hashlib
import json
import os
import shlex
import time
import warnings
from pathlib import Path

from ..errors import CacheMissError, KernelError
from . import compiler, entry, files, headers, settings, stats
from .entry import Entry, Metadata
from .program import Program
from .render import render
from .request import Request

LOCK_SECONDS = 20.0
# A hit renews an entry's modification time if it is older than this, so that prune can tell what is in use.
_RENEW_SECONDS = 3600
_unwritable: set[Path] = set()


class Slot:
    """The place of one program in the caches."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.source = render(program)
        self.options = [*compiler.options_for(program.target), *program.options]
        identity = json.dumps([self.source, self.options, compiler.NVRTC_MAJOR])
        self.key = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self.name = f"{program.target.compile_arch}/{program.name}/{program.label}-{self.key}.cubin"
        self._forbidden: Path | None = None  # a cache that find() was not allowed to read

    def find(self) -> Entry | None:
        """Takes no lock and never loads NVRTC. A bad entry is a miss."""
        writable = settings.cache_dir()
        for root in (writable, *settings.read_only_caches()):
            path = root / self.name
            try:
                found = entry.decode(files.read_regular(path, entry.MAX_BYTES), self.name)
            except PermissionError:
                self._forbidden = root
                continue
            except (OSError, ValueError):
                continue
            with contextlib.suppress(OSError):
                if root is writable and time.time() - path.stat().st_mtime > _RENEW_SECONDS:
                    os.utime(path)
            stats.count(disk_hits=1)
            return found
        return None

    def obtain(self, *, force: bool = False, must_store: bool = False) -> tuple[Entry, bool]:
        """The entry, and whether this call compiled it. `force` ignores what is stored."""
        if not force and (found := self.find()):
            return found, False
        root = settings.cache_dir()
        with contextlib.suppress(OSError):
            files.make_folders(root, self.name)
        path = root / self.name
        with files.best_effort_lock(path.with_suffix(".lock"), LOCK_SECONDS):
            if not force and (found := self.find()):
                return found, False
            made = self._compile()
            try:
                files.write_atomically(files.make_folders(root, self.name), entry.encode(made))
            except OSError as error:
                trouble = files.why_unwritable(root, error)
                if must_store:
                    raise KernelError(trouble) from error
                if root not in _unwritable:
                    _unwritable.add(root)
                    warnings.warn(f"{trouble}. Kernels stay in memory for now.", RuntimeWarning, stacklevel=2)
        return made, True

    def serve(self, request: Request | None, *, refused: bool = False) -> tuple[Entry, bool]:
        """obtain() for a launch, which NVRTC_KERNELS_JIT governs. `refused`: the driver rejected the stored image."""
        if settings.jit_allowed():
            return self.obtain(force=refused)
        if not refused and (found := self.find()):
            return found, False
        state = "was refused by the driver" if refused else "is not in the cache"
        message = f"{self.name} {state}, and NVRTC_KERNELS_JIT=0 forbids compiling it."
        if self._forbidden:
            message += f" This user may not read it from {self._forbidden}."
        if request:
            message += (
                f" Build it with:\nnvrtc-kernels prewarm{' --force' * refused} --spec {shlex.quote(request.to_json())}"
            )
        raise CacheMissError(message)

    def _compile(self) -> Entry:
        program, start = self.program, time.perf_counter()
        # The key has the headers' contents, and not where this machine keeps them.
        folders = headers.search_path(program.include_folders) if program.inline else []
        options = [*program.options, *(f"--include-path={folder}" for folder in folders)]
        made = compiler.compile_source(self.source, program.name, program.target, options)
        stats.count(compiles=1, seconds=time.perf_counter() - start)
        metadata = Metadata(
            self.key, self.source, self.options, made.nvrtc_version, made.log, program.threads, program.shared_bytes
        )
        return Entry(metadata, made.image)
