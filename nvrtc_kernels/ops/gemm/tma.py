"""When linear layers, experts and row-wise kernels on Blackwell use TMA, clusters and PDL, as on Hopper."""

from collections.abc import Callable
from dataclasses import astuple

from ...jit import driver
from ...jit.gate import Gate
from ...jit.program import Program
from ...jit.target import SHARED_BYTES, Target, TmaTarget
from .problem import LinearProblem
from .quantizer import Quantizer


def _sample(plain: Target) -> list[Program]:
    """A verdict holds while the quantiser, and the ring and the reductions of the skinny kernels, stay the same."""
    target, layer = variants(plain)[-1], LinearProblem(4096, 4096, "nvfp4")
    parts = (f"gemm/{part}.cu.j2" for part in ("warp_ring", "split_k"))
    samples = [Program("sample", "", part, layer.template_params(), target, (), 0) for part in parts]
    return [Quantizer.of(layer).program(target), *samples]


GATE = Gate("tma", tuple(arch for arch in SHARED_BYTES if Target(arch, 1, 65_536).capability >= 100), _sample)


def variants(target: Target) -> list[Target]:
    """What this GPU plans for while the gate is shut, and if it has the gate, once that is open."""
    return [target, TmaTarget(*astuple(target))] if GATE.applies(target) else [target]


def planned_target(target: Target, is_open: Callable[[], bool]) -> Target:
    """Only a GPU that has the gate is asked about it."""
    return variants(target)[GATE.applies(target) and is_open()]


def serving_target(device: int) -> Target:
    """Says once why a GPU that has TMA does without."""
    return planned_target(driver.device_target(device), lambda: GATE.admits(device))
