"""What a validation finds."""

from dataclasses import dataclass, field

DONE = '{"done": true}'  # the child's last line


@dataclass(frozen=True)
class Result:
    case: str
    fault: str  # empty if it passed
    error: float
    tolerance: float
    native_us: float | None = None
    portable_us: float | None = None
    kernel: str = ""


@dataclass(frozen=True)
class Trial:
    op: str
    gpu: str
    arch: str
    sms: int
    fault: str = ""  # empty if it passed
    results: list[Result] = field(default_factory=list)
    slower: str = ""  # why it stays off although it passed
