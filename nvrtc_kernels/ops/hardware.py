"""What every op's plan knows about a GPU's limits."""

from ..errors import UnsupportedError
from ..jit.target import Target
from ..quant.formats import ceil_div

_CTA_RESERVE = 1024  # shared memory that the driver takes for each CTA


def shared_budget(target: Target, ctas_per_sm: int) -> int:
    """The shared memory of each of this many CTAs on one SM."""
    return (target.shared_bytes + _CTA_RESERVE) // ctas_per_sm - _CTA_RESERVE


def ctas_on_busiest_sm(ctas: int, cluster: int, target: Target) -> int:
    """A cluster stays within one GPC, so clusters of three or more leave some SMs out."""
    return ceil_div(ctas, target.sms if cluster <= 2 else max(1, target.sms * 6 // 7))


def register_budget(warps: int) -> int:
    """Per thread, with this many warps on an SM. Each quarter of an SM has 512 registers per lane."""
    return min(255, 512 // ceil_div(warps, 4) // 8 * 8)


def require_arithmetic(dtype: str, target: Target) -> None:
    if dtype == "bf16" and not target.has.bf16:
        raise UnsupportedError(f"{target.arch} has no bf16 arithmetic; use fp16 (dtype=torch.float16, or --dtype fp16)")
