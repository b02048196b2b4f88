"""The problems of the work between a model's matrices, which the plugin's part `step` and the loader ask for."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..jit.target import Target
from ..models.layers import Listing
from ..ops.router.plan import RouterProblem
from ..ops.rowwise.plan import ActivationProblem, NormProblem, RotaryProblem
from .problems import Serving, weight_problems


def step_problems(listing: Listing, serving: Serving, target: Target) -> Iterator[tuple[str, Any]]:
    """A size that its op refuses is left out, since such a module keeps its own forward."""
    for op, make in _makers(listing, serving, target) if "hidden_size" in listing.norms else ():
        with contextlib.suppress(ValueError):
            yield op, make()


def _makers(listing: Listing, serving: Serving, target: Target) -> Iterator[tuple[str, Callable[[], Any]]]:
    widths: dict[str, Any] = listing.norms
    for dtype in serving.dtypes_for(target):
        yield "gated_activation", partial(ActivationProblem, dtype)
        for width in widths.values():
            yield "rms_norm", partial(NormProblem, width, dtype)
        for attention in (each for each in listing.attention if each.cached and not each.absorbed):
            yield "rotary", partial(RotaryProblem, attention.head_dim, dtype)
        for experts in sorted(listing.routers):
            yield "router", partial(RouterProblem, experts, widths["hidden_size"], dtype)
    for layer in (layer for layer in listing.layers if layer.op == "linear"):
        for _, problem in weight_problems(layer, serving, target):
            if layer in listing.gated and listing.activation:
                yield "linear", partial(replace, problem, gated=True, activation=listing.activation)
            if problem.input_format and target.has.fp8_mma and layer.k in widths.values():
                yield "rms_norm", partial(NormProblem.before, problem)
