"""What the explain_* functions return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Explanation:
    supported: bool
    reason: str = ""  # why not
    kernel: str = ""
    tiling: str = ""  # for people to read; its form may change
    tested: str = ""  # where this architecture's code has run

    def __bool__(self) -> bool:
        return self.supported
