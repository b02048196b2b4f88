"""File operations that stay correct on shared, read-only and failing disks."""

import contextlib
import errno
import fcntl
import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_GLOB = f".{'[0-9a-f]' * 32}.tmp"


def user_path(text: str | os.PathLike[str], what: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{what} is {os.fspath(text)!r}, but that user has no home folder") from None


def open_regular(path: Path, limit: int) -> BinaryIO:
    """Raises ValueError for what could block or fill memory: a pipe, a device, more than `limit` bytes."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size <= limit:
        return os.fdopen(descriptor, "rb")
    os.close(descriptor)
    raise ValueError(
        f"larger than the limit of {limit >> 20} MiB" if stat.S_ISREG(status.st_mode) else "not a regular file"
    )


def read_regular(path: Path, limit: int) -> bytes:
    with open_regular(path, limit) as file:
        return file.read()


def why_unwritable(root: Path, error: OSError) -> str:
    return f"cannot write to the kernel cache {root} ({error.strerror}); set NVRTC_KERNELS_CACHE_DIR to another folder"


def make_folders(root: Path, name: str) -> Path:
    """Makes room for the entry `name`. New folders get the root's mode, so a shared cache stays shared."""
    root.mkdir(parents=True, exist_ok=True)
    folder = root
    for part in name.split("/")[:-1]:
        folder /= part
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            with contextlib.suppress(OSError):  # some mounts have no modes
                folder.chmod(stat.S_IMODE(root.stat().st_mode))
    return root / name


@contextlib.contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A fresh name in the same folder, removed at the end unless it was renamed."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def create_durably(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
    """Whoever may read the folder may read a `shared` file, whatever the umask."""
    with path.open("xb") as file:
        if shared:
            with contextlib.suppress(OSError):  # some mounts have no modes
                path.chmod(stat.S_IMODE(path.stat().st_mode) | path.parent.stat().st_mode & 0o044)
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, data: bytes) -> None:
    with temporary_beside(path) as temporary:
        with create_durably(temporary, shared=True) as file:
            file.write(data)
        temporary.replace(path)


@contextlib.contextmanager
def best_effort_lock(path: Path, seconds: float) -> Iterator[None]:
    """Holds flock on `path` if it can be had within `seconds`, and goes on either way.

    The lock dies with its holder. The file is never unlinked: on NFS that gives the other waiters stale handles.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            try:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            except PermissionError:  # another user's; a local disk locks it all the same
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            held.callback(_unlock, descriptor)
            deadline = time.monotonic() + seconds
            while not _try_lock(descriptor) and time.monotonic() < deadline:
                time.sleep(0.02)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked child may share the descriptor
    with contextlib.suppress(OSError):
        os.close(descriptor)
