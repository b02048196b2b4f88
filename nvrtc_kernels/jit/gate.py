"""Keeps a kernel that never ran on its hardware off, until the user opts in or it has passed on that GPU."""

import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from . import driver, files, settings
from .program import Program
from .render import render
from .target import Target

VERDICT_VERSION = 1
TESTED = "never ran on this architecture; ran on Hopper with stand-ins for its instructions"
_MAX_VERDICT_BYTES = 1 << 20
_announced: set[str] = set()


@dataclass(frozen=True)
class Gate:
    name: str  # one of settings.GATED
    archs: tuple[str, ...]
    sample: Callable[[Target], Sequence[Program]]  # a verdict holds only while these programs' sources stay the same

    def applies(self, target: Target) -> bool:
        """PTX for an older architecture is how its kernels are tried on a newer GPU."""
        return target.arch in self.archs and not target.ptx

    def is_open(self, device: int) -> bool:
        """Reads the disk, so ask once per kind of call."""
        if not self.applies(driver.device_target(device)):
            return False
        return self.name in settings.unvalidated() or self.has_passed(device)

    def is_open_for(self, gpu: str | None) -> bool:
        """For torch's current GPU, or for a named one, of which no verdict is known."""
        if gpu is not None:
            return self.name in settings.unvalidated()
        import torch

        return self.is_open(torch.cuda.current_device())

    def has_passed(self, device: int) -> bool:
        """A verdict in the writable cache overrules the others. A damaged one is none."""
        name = self._file_name(device)
        for root in settings.caches():
            try:
                verdict = json.loads(files.read_regular(root / name, _MAX_VERDICT_BYTES))
            except (OSError, ValueError, RecursionError):
                continue
            if isinstance(verdict, dict) and (verdict.get("version"), verdict.get("name")) == (VERDICT_VERSION, name):
                return verdict.get("passed") is True
        return False

    def admits(self, device: int) -> bool:
        """is_open() for a call that the kernel could serve. Says once why such calls take the portable path."""
        if self.is_open(device):
            return True
        if self.name not in _announced and self.applies(target := driver.device_target(device)):
            _announced.add(self.name)
            warnings.warn(
                f"{self.name} takes the portable path: its {target.arch} kernel has not passed a validation on this "
                "GPU, or was slower in it. Run `nvrtc-kernels doctor --validate` once, or set "
                f"NVRTC_KERNELS_UNVALIDATED={self.name} to use it unchecked.",
                RuntimeWarning,
                stacklevel=2,
            )
        return False

    def record(self, device: int, passed: bool) -> None:
        name = self._file_name(device)
        verdict = {"version": VERDICT_VERSION, "name": name, "gpu": driver.device_name(device), "passed": passed}
        files.write_atomically(files.make_folders(settings.cache_dir(), name), json.dumps(verdict).encode())

    def _file_name(self, device: int) -> str:
        """GPUs of one model share a verdict."""
        target = driver.device_target(device)
        identity = [driver.device_name(device), asdict(target), [render(program) for program in self.sample(target)]]
        return f"validated/{self.name}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}.json"
