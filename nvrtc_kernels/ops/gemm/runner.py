"""What the runners of every GEMM have in common."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.program import Program
from ...jit.request import Request
from ...jit.target import Target
from ..tuning import Space, Tuned, in_use
from .tma import serving_target

Problem = TypeVar("Problem")
Launch = TypeVar("Launch")
_REMEMBERED_SIZES = 1024


class GemmRunner(Generic[Problem, Launch]):
    """Each kernel is planned and loaded when a call first needs it."""

    op: ClassVar[str]  # its name in specs
    space: ClassVar[type[Space[Any, Any]] | None] = None  # if it can be tuned

    def __init__(self, problem: Problem, device: int, target: Target | None = None) -> None:
        """`target` overrules the TMA gate."""
        self.problem, self.device = problem, device
        self.target = target or serving_target(device)
        self.tuned = in_use(self.space, problem, self.target, device) if self.space else Tuned()
        self._kernels: dict[Hashable, Kernel] = {}
        self._by_size: dict[Any, Launch] = {}

    def _load(self, key: Hashable, program: Callable[[Problem, Target], Program]) -> Kernel:
        if key not in self._kernels:
            request = Request(self.op, self.problem, self.target.plain, self.tuned.excerpt)
            self._kernels[key] = Kernel(program(self.problem, self.target), self.device, request)
        return self._kernels[key]

    def _load_program(self, program: Program) -> Kernel:
        return self._load((program.name, repr(program.params)), lambda *_: program)

    def _remember(self, size: Hashable, launch: Launch) -> Launch:
        if len(self._by_size) >= _REMEMBERED_SIZES:
            self._by_size.clear()
        self._by_size[size] = launch
        return launch


def bias_addresses(bias: Tensor) -> tuple[int, int]:
    """For an operand struct's float_bias and narrow_bias."""
    return (bias.data_ptr(), 0) if bias.dtype is torch.float32 else (0, bias.data_ptr())
