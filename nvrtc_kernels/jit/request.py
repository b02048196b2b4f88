"""What a process asked for, in the form that `prewarm --spec` takes."""

import json
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import settings
from .target import Target

SPEC_VERSION = 1
_recorded: set[tuple[Path, str]] = set()


@dataclass(frozen=True)
class Request:
    op: str
    problem: Any  # the op's frozen dataclass
    target: Target

    def to_json(self) -> str:
        """One line of a spec."""
        return json.dumps({"version": SPEC_VERSION, **asdict(self)}, separators=(",", ":"))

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
