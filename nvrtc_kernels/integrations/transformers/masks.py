"""transformers' masks as the arguments that our attention takes: lengths and a window, never a matrix."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ...errors import UnsupportedError

UNBOUNDED = (-1, -1)
USE_SDPA = 'use attn_implementation="sdpa" for it'
MaskFunction = Callable[..., Any]


@dataclass(frozen=True)
class Mask:
    """Made once per forward pass and kind of layer. Sequence b has lengths[b] keys from starts[b] on."""

    causal: bool
    window: tuple[int, int] = UNBOUNDED
    starts: Tensor | None = None  # int32 [B], if there is padding
    lengths: Tensor | None = None  # int32 [B], if there is padding or the cache has room to spare
    # int64 [B, length], if not all padding is on the left: the orders that put it there.
    key_order: Tensor | None = None
    query_order: Tensor | None = None
    borders: Tensor | None = None  # int32, where each sequence starts if rows hold several
    ndim = 4  # as a finished mask has, so that transformers passes it on

    def to(self, device: torch.device | str | int, **options: Any) -> "Mask":
        """For models that span devices."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {name: v.to(device, **options) for name, v in values.items() if isinstance(v, Tensor)}
        return replace(self, **moved)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    if isinstance(attention_mask, Mask):  # generate() made it ahead of the model
        return attention_mask
    mask = _pattern(mask_function, kv_offset + kv_length)
    # Without causality or a window, queries have no place among the keys, as in cross-attention.
    aligned = mask.causal or mask.window != UNBOUNDED
    end = q_offset + q_length - kv_offset if aligned else kv_length
    if attention_mask is None and not isinstance(end, Tensor) and end == kv_length:
        return mask
    ends = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(end)
    if attention_mask is None:
        return replace(mask, lengths=ends)

    real = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    real = torch.nn.functional.pad(real, (0, kv_length - real.shape[1]))
    places = torch.arange(kv_length, device=device)
    kinds = torch.where(places < ends[:, None], real, 2)  # padding, token, unused room
    starts = (kinds == 0).sum(1, dtype=torch.int32)
    mask = replace(mask, starts=starts, lengths=ends - starts)
    if _may_wait_for(kinds):
        padded, scattered = torch.stack([starts.any(), (kinds.diff() < 0).any()]).tolist()
        if not scattered:
            return mask if padded else replace(mask, starts=None)
    query_kinds = kinds.gather(1, ends[:, None] - q_length + places[:q_length]) if aligned and q_length > 1 else None
    return replace(
        mask,
        key_order=kinds.argsort(stable=True),
        query_order=None if query_kinds is None else query_kinds.argsort(stable=True),
    )


def _may_wait_for(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _pattern(function: MaskFunction, length: int) -> Mask:
    if function is masking_utils.causal_mask_function:
        return Mask(causal=True)
    mask = Mask(causal=False)
    for name, values in _terms(function):
        if name == "causal_mask_function":
            mask = replace(mask, causal=True)
        elif name == "sliding_window_overlay":
            mask = replace(mask, window=(values["sliding_window"] - 1, -1))
        elif name == "sliding_window_bidirectional_overlay":
            mask = replace(mask, window=(values["sliding_window"],) * 2)
        elif name == "packed_sequence_mask_function":
            mask = replace(mask, borders=_borders(values["packed_sequence_mask"]))
        elif name == "chunked_overlay":
            if length > values["chunk_size"]:
                raise UnsupportedError(f"the input is longer than the model's attention chunk; {USE_SDPA}")
        elif name != "bidirectional_mask_function":
            raise UnsupportedError(f"no kernel serves this model's attention mask ({name}); {USE_SDPA}")
    return mask


def _terms(function: MaskFunction) -> Iterator[tuple[str, dict[str, Any]]]:
    """transformers builds a mask as a conjunction of closures. Yields each one's maker and what that was given."""
    name = function.__qualname__.partition(".")[0]
    if function.__module__ != masking_utils.__name__:
        yield f"{function.__module__}.{name}", {}
        return
    values = dict(inspect.getclosurevars(function).nonlocals)
    if name == "and_masks":
        for term in values["mask_functions"]:
            yield from _terms(term)
    elif name == "remap_positions_for_packed_sequence":  # keeps the distances within a sequence
        yield from _terms(values["mask_function"])
    else:
        yield name, values


def _borders(sequence_ids: Tensor) -> Tensor:
    first = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1).flatten() != 0
    return torch.nn.functional.pad(first, (0, 1), value=True).nonzero().flatten().int()
