"""What the engine plugins do with a model's listed layers, unless a switch is set."""

from ..jit.target import Target
from ..models.attention import VISION, Attention
from ..models.layers import Layer, Listing
from .engine_rule import STAYS, Situation, reason_in_name


def for_weights(listing: Listing, layer: Layer, target: Target) -> str:
    downs = (Layer("moe", each.down_format, each.hidden, each.width, each.experts) for each in listing.experts)
    if layer.op == "moe" and layer not in (*listing.experts.values(), *downs):
        return f"{STAYS}: nk.moe cannot run these experts"
    answers = [Situation(target.capability).answer(each) for each in listing.algorithms[layer]]
    reasons = {name.rpartition(".")[2]: reason_in_name(name) for name in sorted(listing.layers[layer])}
    own = [f"{leaf} {STAYS}: {reason}" for leaf, reason in reasons.items() if reason]
    return "; ".join(dict.fromkeys([*(() if all(reasons.values()) else answers), *own]))


def for_attention(listing: Listing, layer: Attention, page_size: int, fp8: bool, target: Target) -> str | None:
    """None for a call that only other callers make."""
    if listing.attention[layer] == {VISION} or (layer.cached and not page_size):
        return None
    traits = {"paged": page_size > 0, "fp8": fp8, "head_dim": layer.head_dim}
    return Situation(target.capability).attention_answer(**traits, sparse_heads=layer.heads * layer.sparse)
