"""What the explain_* functions share."""

from dataclasses import dataclass

from ..jit import driver
from ..jit.target import Target, gpu_target


@dataclass(frozen=True)
class Explanation:
    supported: bool
    reason: str = ""  # why not
    kernel: str = ""
    tiling: str = ""  # for people to read; its form may change
    tested: str = ""  # where this architecture's code has run
    source: str = ""  # what chose the tiling: the rule, or a tuning table

    def __bool__(self) -> bool:
        return self.supported


def explained_gpu(gpu: str | None) -> tuple[Target, int | str]:
    """The named GPU or else torch's current one, with that name or its index."""
    if gpu is not None:
        return gpu_target(gpu), gpu
    import torch

    return driver.current_target(), torch.cuda.current_device()
