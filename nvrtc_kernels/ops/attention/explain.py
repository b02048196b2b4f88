"""nk.explain_attention: whether a call is supported, why not, and which kernel it gets."""

from ...errors import UnsupportedError
from ...jit import driver
from ...jit.gate import TESTED
from ...jit.target import gpu_target
from ...quant.formats import dtype_name
from ..explanation import Explanation
from .plan import GATE, choose_tiling
from .problem import AttentionProblem
from .tilings import Tcgen05


def explain_attention(
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int | None = None,
    *,
    batch: int = 1,
    queries: int = 1,
    keys: int = 4096,
    dtype: object = "bf16",
    fp8_kv: bool = False,
    page_size: int = 0,
    absorbed: bool = False,
    num_splits: int = 0,
    gpu: str | None = None,
) -> Explanation:
    """Plans a call without compiling it, for a named GPU or else for the current one. Lengths are per sequence."""
    target = driver.current_target() if gpu is None else gpu_target(gpu)
    try:
        dims = head_dim, head_dim if value_dim is None else value_dim
        problem = AttentionProblem(heads, kv_heads, *dims, dtype_name(dtype), fp8_kv, page_size, absorbed=absorbed)
        tiling = choose_tiling(
            problem, target, batch, batch * queries, queries, keys, num_splits != 1, True, lambda: GATE.is_open_for(gpu)
        )
    except (UnsupportedError, ValueError) as error:
        return Explanation(False, str(error))
    tested = TESTED if isinstance(tiling, Tcgen05) else target.tested
    return Explanation(True, "", tiling.variant(problem, target).program.name, repr(tiling), tested)
