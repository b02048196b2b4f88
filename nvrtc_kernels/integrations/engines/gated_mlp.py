"""Recognises an MLP whose activation can move into the epilogue of its first layer."""

from typing import Any

import torch

from ..twins import run_twin, seeded


def feeds_only_its_activation(mlp: Any) -> bool:
    """Whether its forward is down_proj(act_fn(gate_up_proj(x))). In the twin, any other use of the product fails."""
    x, activated, y = seeded()(3, 2, 8)
    product, seen = object(), []

    def stand_in(name: str, result: object) -> Any:
        def forward(given: object, *_: object) -> object:
            seen.append(given)
            return (result, None) if getattr(getattr(mlp, name), "return_bias", False) else result

        return forward

    results = {"gate_up_proj": product, "act_fn": activated, "down_proj": y}
    try:
        found = run_twin(mlp, {name: stand_in(name, result) for name, result in results.items()}, x)
        return len(seen) == 3 and seen[1] is product and torch.is_tensor(found)
    except Exception:  # a model's own code can raise anything
        return False
