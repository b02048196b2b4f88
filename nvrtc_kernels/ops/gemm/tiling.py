"""What the tilings of every GEMM have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from ...errors import UnsupportedError
from ...jit.program import Program
from ...jit.target import Target
from ..hardware import shared_budget
from .problem import LinearProblem

FRAGMENT_BYTES = 512  # of a warp's accumulators for one MMA
Problem = TypeVar("Problem")
Candidate = TypeVar("Candidate", bound="Tiling")  # type: ignore[type-arg]


class Tiling(ABC, Generic[Problem]):
    """One kernel's parameters, as a frozen dataclass. A call's `size` is its rows or, for experts, its groups."""

    tokens: int  # of one output tile

    @abstractmethod
    def fits(self, problem: Problem, target: Target) -> bool:
        """Whether it has enough shared memory, and by an estimate enough registers."""

    @abstractmethod
    def program(self, problem: Problem, target: Target) -> Program: ...

    @abstractmethod
    def grid(self, problem: Problem, target: Target, size: int) -> int:
        """The number of CTAs."""

    def cost(self, problem: Problem, target: Target, size: int) -> float:
        """An estimate of its time, to be compared only with those of the other candidates for this size.

        Without one, candidates come in their order of preference.
        """
        return 0


def cheapest(candidates: Iterable[Candidate], problem: object, target: Target, size: int) -> Candidate:
    best = min(candidates, key=lambda tiling: tiling.cost(problem, target, size), default=None)
    if best is None:
        raise no_room(target)
    return best


def no_room(target: Target) -> UnsupportedError:
    return UnsupportedError(f"no kernel for {target.arch} fits in {target.shared_bytes} bytes of shared memory")


def cluster_sizes(target: Target) -> tuple[int, ...]:
    """Over which a skinny kernel may split K."""
    return (1, 2, 4) if target.has.clusters else (1,)


def inbox_bytes(fragments: int, cluster: int) -> int:
    """Of one warp's width of ClusterPartials, in templates/gemm/split_k.cu.j2."""
    return -(-fragments // cluster) * cluster * FRAGMENT_BYTES if cluster > 1 else 0


def tiled_stage_bytes(layer: LinearProblem, tiles: int, tokens: int) -> int:
    """With FP8 activations, a stage of the tiled kernels has two k-blocks, and its tokens' scales."""
    weights = tiles * layer.spec.stage_bytes
    return 2 * weights + 132 * tokens if layer.input_format else weights + 128 * tokens


def uncrowded(shared_bytes: int, target: Target, ctas_per_sm: int) -> int:
    """Enough shared memory to keep further CTAs of the same kernel off an SM.

    A launch with PDL fills whichever SMs free up first. Room for more CTAs than the plan wants on one SM would spread
    the grid unevenly, at up to twice the time.
    """
    return max(shared_bytes, shared_budget(target, ctas_per_sm + 1) + 256) if target.has.pdl else shared_bytes
