"""What this process has compiled and what it found on disk."""

import os
import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    compiles: int = 0
    disk_hits: int = 0
    compile_seconds: float = 0.0


_lock = threading.Lock()
_total = Stats()


def stats() -> Stats:
    """A snapshot of this process's counters."""
    return _total


def count(*, compiles: int = 0, disk_hits: int = 0, seconds: float = 0.0) -> None:
    global _total
    with _lock:
        _total = Stats(_total.compiles + compiles, _total.disk_hits + disk_hits, _total.compile_seconds + seconds)


def _start_again() -> None:
    global _lock, _total
    _lock, _total = threading.Lock(), Stats()


os.register_at_fork(after_in_child=_start_again)
