"""nk.explain_linear: whether a call is supported, why not, and which kernel it gets."""

from dataclasses import dataclass

from ...errors import UnsupportedError
from ...jit import driver
from ...jit.target import gpu_target
from ...quant.formats import dtype_name
from .plan import bucket_of, choose_tiling
from .problem import LinearProblem


@dataclass(frozen=True)
class Explanation:
    supported: bool
    reason: str = ""  # why not
    kernel: str = ""
    tiling: str = ""  # for people to read; its form may change
    tested: str = ""  # where this architecture's code has run

    def __bool__(self) -> bool:
        return self.supported


def explain_linear(
    n: int,
    k: int,
    format: str = "nvfp4",
    *,
    rows: int = 1,
    dtype: object = "bf16",
    batch_invariant: bool = False,
    gpu: str | None = None,
) -> Explanation:
    """Plans a call without compiling it, for a named GPU or else for the current one."""
    target = driver.current_target() if gpu is None else gpu_target(gpu)
    try:
        problem = LinearProblem(n, k, format, dtype_name(dtype), batch_invariant)
        tiling = choose_tiling(problem, target, bucket_of(rows))
    except (UnsupportedError, ValueError) as error:
        return Explanation(False, str(error))
    return Explanation(True, "", tiling.variant(problem, target).program.name, repr(tiling), target.tested)
