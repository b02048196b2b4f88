"""What a gated weight must be: the gate's rows and then up's, which an activation joins. Imports no torch."""

from collections.abc import Sequence

from .formats import check_flag

ACTIVATIONS = ("swiglu", "geglu")


def check_gated(gated: bool, shape: Sequence[int], needs_whole_tiles: bool) -> None:
    check_flag("gated", gated)
    if gated and len(shape) > 2:
        raise ValueError("gated=True is for one matrix; nk.moe takes a stack of gated experts as it is")
    if gated and shape[0] % (multiple := 16 if needs_whole_tiles else 2):
        raise ValueError(
            f"a gated weight has the gate's rows and then up's, so N must be a multiple of {multiple}, not {shape[0]}"
        )


def check_activation(activation: object, gated: bool) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be swiglu, geglu or None, not {activation!r:.80}")
    if activation and not gated:
        raise ValueError(f"activation={activation!r} needs a weight that was packed with gated=True")
