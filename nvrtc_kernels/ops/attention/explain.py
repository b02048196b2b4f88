"""nk.explain_attention: whether a call is supported, why not, and which kernel it gets."""

from ...errors import UnsupportedError
from ...jit.gate import TESTED
from ...quant.formats import dtype_name
from ..explanation import Explanation, explained_gpu
from ..tuning import RULE, in_use
from .plan import GATE, band_of, choose_tiling
from .problem import AttentionProblem
from .space import AttentionSpace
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
    target, which = explained_gpu(gpu)
    try:
        dims = head_dim, head_dim if value_dim is None else value_dim
        problem = AttentionProblem(heads, kv_heads, *dims, dtype_name(dtype), fp8_kv, page_size, absorbed=absorbed)
        band = band_of(problem, target, batch, batch * queries, queries, keys, num_splits != 1, True)
        tuned = in_use(AttentionSpace, problem, target, which)
        tiling = choose_tiling(problem, target, band, tuned.choices, lambda: GATE.is_open_for(gpu))
    except (UnsupportedError, ValueError) as error:
        return Explanation(False, str(error))
    tested, source = (TESTED, RULE) if isinstance(tiling, Tcgen05) else (target.tested, tuned.source(band))
    return Explanation(True, "", tiling.variant(problem, target).program.name, repr(tiling), tested, source)
