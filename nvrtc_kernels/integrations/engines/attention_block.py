"""Recognises the usual attention block by what its forward does, whatever its class or its source.

That is: a projection to q, k and v, perhaps a norm of each head of q and k, rotary, attention, and a projection.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

_TOKENS = 3


def has_head_norms(block: Any) -> bool:
    return getattr(block, "q_norm", None) is not None


def is_usual(block: Any, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Runs a twin of the block, in which each part is a stand-in that leaves its own mark on the numbers."""
    if sorted(inspect.signature(block.forward).parameters) != ["hidden_states", "positions"]:
        return False
    numbers = torch.Generator().manual_seed(0)
    widths = [count * head_dim for count in (heads, kv_heads, kv_heads)]
    qkv, hidden, attended = (
        100 * torch.randn(_TOKENS, width, generator=numbers, dtype=torch.float32, device="cpu")
        for width in (sum(widths), 8, widths[0])
    )
    positions = torch.tensor([0, 5, 2**20], device="cpu")
    seen: list[Tensor] = []

    def norm(factor: float) -> Any:
        return lambda x: factor * x.flip(-1)  # which shows that it was given single heads

    def attend(*tensors: Tensor) -> Tensor:
        seen.extend(tensor.flatten(1) for tensor in tensors)
        return attended.clone()

    def rotary(given: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q.flatten(1) + given[:, None], k.flatten(1) - given[:, None]

    parts = {"qkv_proj": lambda x: (qkv + x.sum(), None), "attn": attend, "o_proj": lambda x: (5 * x, None)}
    parts |= {"rotary_emb": rotary} | ({"q_norm": norm(2), "k_norm": norm(3)} if has_head_norms(block) else {})
    twin = copy.copy(block)
    # Any other layer or weight is then missing, and so a forward that uses one fails.
    twin.__dict__ |= parts | {"_modules": {}, "_parameters": {}, "_buffers": {}}
    try:
        found = type(block).forward(twin, positions=positions, hidden_states=hidden.clone())
    except Exception:  # a model's own code can raise anything
        return False
    q, k, v = (qkv + hidden.sum()).split(widths, 1)
    if has_head_norms(block):
        q, k = (norm(factor)(x.unflatten(1, (-1, head_dim))) for factor, x in ((2, q), (3, k)))
    wanted = [*rotary(positions, q, k), v, 5 * attended]
    return len(seen) == 3 and isinstance(found, Tensor) and all(map(torch.equal, [*seen, found], wanted))
