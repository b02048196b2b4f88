"""One file that carries a cache.

Format: magic, format version, number of entries; each entry's name length, length, name and file; SHA-256 of all
that. Nothing is compressed, so nothing can unpack to more than the file's size. In version 2, a tuning table may stand
in the place of an entry.
"""

import contextlib
import hashlib
import os
import struct
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from ..errors import KernelError
from . import entry, files, settings, table, tables, upkeep

VERSIONS = (1, 2)
MAX_BYTES = 4 << 30
_MAGIC = b"NVRTCBDL"
_HEADER = struct.Struct("<8sII")
_RECORD = struct.Struct("<HI")


def export_bundle(path: Path) -> int:
    """Writes every entry and table that a lookup would find, and returns the number of entries."""
    scanned = upkeep.scan()
    sound = {stored.name: stored for stored in reversed(scanned) if not stored.fault()}
    if damaged := [stored for stored in scanned if stored.name not in sound]:
        if isinstance(fault := damaged[0].fault(), OSError):
            raise KernelError(f"cannot read {damaged[0].path}: {fault.strerror}")
        raise KernelError(f"{damaged[0].path} is damaged; `nvrtc-kernels verify --fix` removes damaged entries")
    if not sound:
        raise KernelError(f"the cache {settings.cache_dir()} is empty, so there is nothing to export")
    path = Path(os.path.realpath(path))  # the file behind a link is replaced, and the link stays
    if not path.parent.is_dir() or (os.path.lexists(path) and not path.is_file()):
        raise KernelError(f"cannot write {path}: it must name a file in an existing folder")
    tuned, faults = tables.scan()
    for cause in faults:
        warnings.warn(f"{cause}. It is left out.", RuntimeWarning, stacklevel=2)
    records = chain(
        ((name, files.read_regular(stored.path, entry.MAX_BYTES)) for name, stored in sorted(sound.items())),
        ((each.name, table.encode(each)) for each in tuned),
    )
    checksum = hashlib.sha256()
    with files.temporary_beside(path) as temporary:
        with files.create_durably(temporary) as file:

            def write(data: bytes) -> None:
                checksum.update(data)
                file.write(data)

            write(_HEADER.pack(_MAGIC, 2 if tuned else 1, len(sound) + len(tuned)))
            for name, data in records:
                write(_RECORD.pack(len(name), len(data)) + name.encode() + data)
            file.write(checksum.digest())
            if file.tell() > MAX_BYTES:
                raise KernelError(f"the bundle would pass the limit of {MAX_BYTES >> 20} MiB; prune the cache first")
        temporary.replace(path)
    return len(sound)


def import_bundle(path: Path) -> int:
    """Adds a bundle's entries to the writable cache, all or none, then its tables. Returns the entries' number."""
    try:
        with files.open_regular(path, MAX_BYTES) as file, contextlib.ExitStack() as cleanup:
            for _ in read_records(file):  # a bad bundle does not even leave folders
                pass
            file.seek(0)
            staged, tuned = [], []
            for name, data in read_records(file):
                root = settings.cache_dir()
                if not (root / name).parent.resolve().is_relative_to(root.resolve()):
                    raise ValueError(f"a link leads {(root / name).parent} out of the cache")
                if table.NAME.fullmatch(name):
                    tuned.append(table.decode(data))
                    continue
                place = files.make_folders(root, name)
                if place.is_dir() and not place.is_symlink():
                    raise ValueError(f"a folder lies at {place}, where an entry belongs")
                temporary = cleanup.enter_context(files.temporary_beside(place))
                with files.create_durably(temporary, shared=True) as copy:
                    copy.write(data)
                staged.append((temporary, place))
            for temporary, place in staged:
                temporary.replace(place)
    except ValueError as error:
        raise KernelError(f"cannot import {path}: {error}. Nothing was imported.") from error
    for each in tables.merged(tuned):
        tables.store(each)
    return len(staged)


def read_records(file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    """Each record's name and file. Raises ValueError at the first damage, which may be the final checksum."""
    checksum = hashlib.sha256()

    def read(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise ValueError("the bundle is cut short")
        checksum.update(data)
        return data

    magic, version, count = _HEADER.unpack(read(_HEADER.size))
    if magic != _MAGIC:
        raise ValueError("not a kernel bundle")
    if version not in VERSIONS:
        raise ValueError(f"bundle format {version}; this release reads formats up to {VERSIONS[-1]}")
    for _ in range(count):
        name_size, size = _RECORD.unpack(read(_RECORD.size))
        name = read(name_size).decode("ascii", errors="replace")
        is_table = version == 2 and table.NAME.fullmatch(name)
        if not (is_table or entry.NAME.fullmatch(name)):
            raise ValueError(f"{name[:200]!r} is not the name of a cache entry")
        if size > (limit := table.MAX_BYTES if is_table else entry.MAX_BYTES):
            raise ValueError(f"{name} is larger than the limit of {limit >> 20} MiB")
        data = read(size)
        try:
            table.decode(data) if is_table else entry.decode(data, name)
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}") from error
        yield name, data
    if file.read(checksum.digest_size + 1) != checksum.digest():
        raise ValueError("the bundle's checksum does not match")
