"""How a router chooses among its logits, and that choice in plain torch, for CPU tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

SCORINGS = ("softmax", "sigmoid")
MAX_TOP_K = MAX_GROUPS = 32


class Selection(NamedTuple):
    top_k: int
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0

    def check(self, experts: int) -> None:
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring must be softmax or sigmoid, not {self.scoring!r:.80}")
        _check_count("groups", self.groups, MAX_GROUPS)
        if experts % self.groups:
            raise ValueError(f"the {experts} experts do not make {self.groups} equal groups")
        _check_count("top_groups", self.top_groups, self.groups)
        _check_count("top_k", self.top_k, min(MAX_TOP_K, experts // self.groups * self.top_groups))
        if not isinstance(self.scale, int | float):
            raise TypeError(f"scale must be a number, not {type(self.scale).__name__}")
        if not -1e30 <= self.scale <= 1e30:
            raise ValueError(f"scale must be from -1e30 to 1e30, not {self.scale}")

    @torch.no_grad()
    def reference(self, logits: Tensor, bias: Tensor | None, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = logits.double()
        scores = logits.softmax(-1) if self.scoring == "softmax" else logits.sigmoid()
        merits = logits if bias is None else scores + bias
        order = _best_first(merits)
        if self.top_groups < self.groups:
            size = logits.shape[-1] // self.groups
            best = merits.reshape(*merits.shape[:-1], self.groups, size).topk(1 if bias is None else min(size, 2))[0]
            is_out = _best_first(best.sum(-1)).argsort(-1) >= self.top_groups
            order = order.gather(-1, is_out.gather(-1, order // size).argsort(dim=-1, stable=True))
        ids = order[..., : self.top_k]
        weights = scores.gather(-1, ids)
        weights = self.scale * (weights / (weights.sum(-1, keepdim=True) + 1e-20) if self.renormalize else weights)
        if padding is not None:
            ids, weights = ids.masked_fill(padding[..., None], -1), weights.masked_fill(padding[..., None], 0)
        return ids.int().contiguous(), weights.float().contiguous()


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)


def _check_count(name: str, count: int, most: int) -> None:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{name} must be an integer, not {type(count).__name__}")
    if not 1 <= count <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {count}")
