"""nk.explain_linear: whether a call is supported, why not, and which kernel it gets."""

from ...errors import UnsupportedError
from ...jit.gate import TESTED
from ...jit.target import Target
from ...quant.formats import dtype_name
from ...quant.inputs import NVFP4_INPUTS, choose_inputs
from ..explanation import Explanation, explained_gpu
from ..gemm import fp8, tma
from ..gemm.plan import bucket_of
from ..gemm.problem import LinearProblem
from ..mm_fp4 import plan as fp4_plan
from ..mm_fp4.problem import MmFp4Problem
from ..tuning import RULE, in_use
from .plan import choose_tiling
from .space import LinearSpace, band_of


def explain_linear(
    n: int,
    k: int,
    format: str = "nvfp4",
    *,
    rows: int = 1,
    dtype: object = "bf16",
    batch_invariant: bool = False,
    gpu: str | None = None,
    input_scale: bool = False,
    input_format: str | None = None,
) -> Explanation:
    """Plans a call without compiling it, for a named GPU or else for the current one.

    `input_scale` says whether the weight has one, and `input_format` is pack_weight's.
    """
    target, which = explained_gpu(gpu)
    try:
        problem = LinearProblem(n, k, format, dtype_name(dtype), batch_invariant, input_format)
        if choose_inputs(problem.spec, input_format, input_scale) == NVFP4_INPUTS:
            return _explain_w4a4(problem, target, rows, fp4_plan.GATE.is_open_for(gpu))
        target = tma.planned_target(target, lambda: tma.GATE.is_open_for(gpu))
        if not (fp8.wants_fp8(problem, rows) and fp8.has_fp8(target, fp8.GATE.is_open_for(gpu))):
            problem = problem.plain
        tiling = choose_tiling(problem, target, bucket_of(rows))
    except (UnsupportedError, ValueError) as error:
        return Explanation(False, str(error))
    tuned, band = in_use(LinearSpace, problem, target, which), band_of(problem, rows)
    tiling = tuned.choices.get(band, tiling)
    details = repr(tiling) + " with FP8 activations" * bool(problem.input_format)
    return Explanation(True, "", tiling.program(problem, target).name, details, target.tested, tuned.source(band))


def _explain_w4a4(layer: LinearProblem, target: Target, rows: int, native: bool) -> Explanation:
    problem = MmFp4Problem(layer.n, layer.k, layer.dtype, layer.batch_invariant)
    tiling = fp4_plan.choose_tiling(problem, target, rows, native)
    tested = TESTED if native else target.tested
    return Explanation(True, "", tiling.program(problem, target).name, repr(tiling), tested, RULE)
