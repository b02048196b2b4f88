"""What a process asked for, in the form that `prewarm --spec` takes."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from .target import Target

SPEC_VERSION = 1


@dataclass(frozen=True)
class Request:
    op: str
    problem: Any  # the op's frozen dataclass
    target: Target

    def to_json(self) -> str:
        """One line of a spec."""
        return json.dumps({"version": SPEC_VERSION, **asdict(self)}, separators=(",", ":"))
