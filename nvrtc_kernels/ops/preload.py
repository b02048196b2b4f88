"""nk.preload."""

from ..quant.packed import PackedWeight, require_packed
from .linear.op import preload_linear
from .moe.op import preload_experts


def preload(
    w: PackedWeight,
    w_down: PackedWeight | None = None,
    *,
    activation: str | None = "swiglu",
    limit: float | None = None,
    has_bias: bool = False,
    batch_invariant: bool = False,
) -> None:
    """Loads every kernel that calls can need, so that no later one compiles or reads the disk.

    One weight is for nk.linear, with its activation if it is gated. Two stacks are for nk.moe, with its activation, its
    limit and whether it gets a bias.
    """
    require_packed(w)
    if w_down is not None:
        preload_experts(w, w_down, str(activation), bool(batch_invariant), limit, bool(has_bias))
    elif w._experts:
        raise ValueError("w is a stack of experts; nk.moe's kernels need both stacks: preload(w_up, w_down)")
    else:
        preload_linear(w, activation if w._gated else None, bool(batch_invariant))
