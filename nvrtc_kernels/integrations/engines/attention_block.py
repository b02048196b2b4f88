"""Recognises the usual attention block by what its forward does.

That is: a projection to q, k and v, perhaps a norm of each head of q and k, rotary, attention, and a projection. vLLM's
own blocks take positions and have a module for rotary. Those from transformers take the cosines and the sines.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..twins import run_twin, seeded

_TOKENS = 3


def has_head_norms(block: Any) -> bool:
    return getattr(block, "q_norm", None) is not None


def is_from_transformers(block: Any) -> bool:
    return "position_embeddings" in inspect.signature(block.forward).parameters


def is_usual(block: Any, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Runs a twin of the block, in which each part is a stand-in that leaves its own mark on the numbers."""
    random = seeded()
    widths, is_foreign = [count * head_dim for count in (heads, kv_heads, kv_heads)], is_from_transformers(block)
    qkv, hidden, attended = (100 * random(_TOKENS, width) for width in (sum(widths), 8, widths[0]))
    positions, (cos, sin) = torch.tensor([0, 5, 2**20], device="cpu"), random(2, _TOKENS, 1, head_dim)
    seen: list[Tensor] = []

    def projected(y: Tensor, x: Tensor) -> Any:
        return y.view(*x.shape[:-1], -1) if is_foreign else (y, None)

    def norm(factor: float, x: Tensor) -> Tensor:
        return factor * x.flip(-1)  # which shows that it was given single heads

    def rotary(given: Tensor, q: Tensor, k: Tensor) -> list[Tensor]:
        if not is_foreign:
            return [q.flatten(1) + given[:, None], k.flatten(1) - given[:, None]]
        return [x * cos + torch.cat([-x[..., head_dim // 2 :], x[..., : head_dim // 2]], -1) * sin for x in (q, k)]

    def attend(*tensors: Tensor) -> Tensor:
        seen.extend(tensors)
        return attended.clone()

    parts: dict[str, Callable[..., Any]] = {"attn": attend, "o_proj": lambda x: projected(5 * x, x)}
    parts |= {"qkv_proj": lambda x: projected(qkv + x.sum(), x)} | ({} if is_foreign else {"rotary_emb": rotary})
    parts |= {"q_norm": partial(norm, 2), "k_norm": partial(norm, 3)} if has_head_norms(block) else {}
    given: dict[str, Any] = {"positions": positions, "hidden_states": hidden.clone()}
    if is_foreign:
        given = {"hidden_states": hidden[None].clone(), "attention_mask": None, "position_ids": positions[None]}
        given["position_embeddings"] = cos.transpose(0, 1), sin.transpose(0, 1)
    elif len(inspect.signature(block.forward).parameters) != len(given):
        return False
    try:
        found = run_twin(block, parts, **given)
        seen.append(found[0][0] if is_foreign else found)
        q, k, v = (x.unflatten(1, (-1, head_dim)) for x in (qkv + hidden.sum()).split(widths, 1))
        q, k = (norm(2, q), norm(3, k)) if has_head_norms(block) else (q, k)
        pairs = zip(seen, [*rotary(positions, q, k), v, 5 * attended], strict=True)
        return all(torch.allclose(x.flatten(1), wanted.flatten(1), rtol=1e-6, atol=1e-4) for x, wanted in pairs)
    except Exception:  # a model's own code can raise anything
        return False
