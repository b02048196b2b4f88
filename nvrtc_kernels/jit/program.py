"""A plan's result: everything needed to build one kernel and to launch it."""

from collections.abc import Mapping
from dataclasses import dataclass

from .target import Target


@dataclass(frozen=True)
class Program:
    name: str  # the entry point, and the kernel's folder in the cache
    label: str  # the readable part of the cache entry's file name
    template: str  # a path under templates/ or, if `inline`, the template itself
    params: Mapping[str, object]
    target: Target
    arguments: tuple[str, ...]  # one struct code per kernel parameter
    threads: int
    shared_bytes: int = 0
    overlap: bool = False  # the kernel waits for its predecessor itself, so its launch may overlap that one's end
    inline: bool = False
