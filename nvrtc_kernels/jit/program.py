"""A plan's result: everything needed to build one kernel and to launch it."""

from collections.abc import Mapping
from dataclasses import dataclass

from .structs import Struct
from .target import Target


@dataclass(frozen=True)
class Program:
    name: str  # the entry point, and the kernel's folder in the cache
    label: str  # the readable part of the cache entry's file name
    template: str  # a path under templates/ or, if `inline`, the template itself
    params: Mapping[str, object]
    target: Target
    arguments: tuple[Struct | str, ...]  # for each kernel parameter, its struct or its struct code
    threads: int
    shared_bytes: int = 0
    pdl: bool = False  # whether it may start before its predecessor ends, and so waits for that one itself
    inline: bool = False
    # Only users' kernels have these.
    block: tuple[int, int, int] | None = None  # how its threads are arranged, if not in a line
    options: tuple[str, ...] = ()
    include_folders: tuple[str, ...] = ()

    @property
    def codes(self) -> list[str]:
        """The struct code of each kernel parameter."""
        return [each.code if isinstance(each, Struct) else each for each in self.arguments]
