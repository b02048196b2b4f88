"""On SM120, an engine keeps its W4A4 layers, and we take their products of a few rows.

Both engines call FlashInfer's mm_fp4 inside an opaque op, so the choice by rows survives torch.compile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...jit.driver import current_target
from ...ops.mm_fp4.op import mm_fp4, preload
from ...ops.mm_fp4.plan import GATE
from .engine import Engine, wrap

MAX_ROWS = 16
_SAME_LAYOUT = ("auto", "cutlass", "cudnn", "cute-dsl", "b12x")  # of FlashInfer's backends
_PARAMETERS = "a b a_descale b_descale alpha out_dtype ..."
_loaded: set[tuple[int, int, torch.dtype]] = set()


def take_small_calls(engine: Engine, name: str, method: Any, target: str) -> None:
    """For a layer that the engine's `method` runs, through the function at `target`."""
    if not GATE.applies(current_target()):
        return
    if engine.is_deterministic():
        engine.keeps("mm_fp4", "a change of kernel with the number of rows would change a row's bits")
        return
    if not GATE.is_open(device := torch.cuda.current_device()):
        engine.keeps("mm_fp4", "our kernel has not been validated on this GPU; run `nvrtc-kernels doctor --validate`")
        return
    with engine.plugging_in():
        wrap(target, _PARAMETERS, product)
    create_weights = method.create_weights

    def create_and_load(layer: Any, *arguments: Any, params_dtype: torch.dtype, **options: Any) -> None:
        create_weights(layer, *arguments, params_dtype=params_dtype, **options)
        n, half_k = (layer.weight if hasattr(layer, "weight") else layer.weight_packed).shape
        load(n, 2 * half_k, params_dtype, torch.device("cuda", device))
        engine.say(f"serves the mm_fp4 calls of {name} that have up to {MAX_ROWS} rows")

    method.create_weights = create_and_load


def load(n: int, k: int, dtype: torch.dtype, device: torch.device) -> None:
    preload(n, k, dtype, device)
    _loaded.add((n, k, dtype))


def product(theirs: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """A weight that the engine padded or shuffled stays with it."""
    if len(arguments) == 6 and options.keys() <= {"backend", "block_size", "use_8x4_sf_layout", "use_nvfp4"}:
        a, b, *_, dtype = arguments
        if (
            a.shape[0] <= MAX_ROWS
            and (b.shape[1], 2 * b.shape[0], dtype) in _loaded
            and options.get("backend", "auto") in _SAME_LAYOUT
            and options.get("block_size", 16) == 16
            and options.get("use_nvfp4", True)
            and not options.get("use_8x4_sf_layout")
        ):
            return mm_fp4(*arguments)
    return theirs(*arguments, **options)
