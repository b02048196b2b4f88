"""What a process asked for, in the form that `prewarm --spec` takes."""

import json
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import settings
from .table import Table
from .target import Target

SPEC_VERSIONS = (1, 2)  # the second has a table
_recorded: set[tuple[Path, str]] = set()


@dataclass(frozen=True)
class Request:
    op: str
    problem: Any  # the op's frozen dataclass
    target: Target
    table: Table | None = None  # the part of a tuning table that its plan follows

    def to_json(self) -> str:
        """One line of a spec."""
        line = {"version": 1, "op": self.op, "problem": asdict(self.problem), "target": asdict(self.target)}
        if self.table:
            line |= {"version": 2, "table": self.table.to_object()}
        return json.dumps(line, separators=(",", ":"))

    def record(self) -> None:
        """Appends this request to NVRTC_KERNELS_RECORD's file, once per process. Many processes can share the file."""
        if (path := settings.record_file()) is None or (path, line := self.to_json()) in _recorded:
            return
        _recorded.add((path, line))
        try:
            with path.open("ab", buffering=0) as file:
                file.write(f"{line}\n".encode())
        except OSError as error:
            warnings.warn(f"NVRTC_KERNELS_RECORD: cannot write {path} ({error.strerror})", RuntimeWarning, stacklevel=2)
