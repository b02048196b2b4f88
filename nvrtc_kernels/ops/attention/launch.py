"""One kernel's part in an attention call: its grid, its scratch memory, and the arguments that do not change."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.tensor_map import Extents, tensor_map
from ...quant.formats import ceil_div
from ..arguments import span_bytes
from ..ticket import TICKET
from .call import Inputs, Options
from .checks import FP8, Sizes, is_uniform
from .operands import OPERANDS, page_divisor
from .problem import MAX_LENGTH, AttentionProblem
from .tilings import COUNTER_BYTES, Variant

UNBOUNDED = 2 * MAX_LENGTH
# Heads take turns in sections whose K and V have about this many bytes, so that they stay in L2. A kernel that is not
# persistent gains more from one section's even end.
SECTION_BYTES, PLAIN_SECTION_BYTES = 15 << 20, 24 << 20
# One CTA joins a decode's splits if a tile's can have at most this many values. Others take the combine kernel.
MOST_JOINED_VALUES = 20_000


class Loaded(NamedTuple):
    variant: Variant
    kernel: Kernel
    combine: Kernel | None


class Described(NamedTuple):
    """What is known about a call before its lengths are."""

    problem: AttentionProblem
    inputs: Inputs
    options: Options
    sizes: Sizes
    out_strides: tuple[int, ...]
    sms: int


class Launch:
    def __init__(self, call: Described, loaded: Loaded, usual_queries: int, own: range = range(UNBOUNDED)) -> None:
        """It takes the sequences whose number of queries is in `own`. Most of them have `usual_queries`."""
        variant, self.kernel, self.combine = loaded
        self.scratch_bytes, ticket = 0, TICKET
        if variant.combine:
            self._size_decode(call, variant)
            blocks = ceil_div(call.sizes.top_k or call.sizes.most_keys, variant.keys)
            splits, rows = min(self.ctas // variant.ctas_per_worker, blocks), call.problem.heads_per_kv * usual_queries
            if splits * rows * call.problem.value_dim > MOST_JOINED_VALUES:
                ticket = 0
            if ticket or not self.scratch_bytes:
                self.combine = None
        else:
            self._size_prefill(call, variant)
        self.settings = OPERANDS.packer.pack(*_strides_of(call), *_numbers_of(call, variant), own[0], own[-1], ticket)
        self.device, caches = call.inputs.q.get_device(), call.inputs[1:3] if variant.tma_keys else ()
        self.maps = [(span_bytes(cache), *_map_shape(cache, variant.tma_keys)) for cache in caches]

    def _size_decode(self, call: Described, variant: Variant) -> None:
        blocks = ceil_div(call.sizes.top_k or call.sizes.most_keys, variant.keys)
        splits = blocks if blocks > 4 else 1  # joining would cost more than splitting gains
        most_workers = max(1, call.sms * variant.ctas_per_sm // variant.ctas_per_worker)
        tiles = most_tiles(call.problem, variant.rows, call.inputs, call.sizes)
        self.ctas = min(most_workers, tiles // variant.ctas_per_worker * splits) * variant.ctas_per_worker
        if splits > 1:
            self.scratch_bytes = variant.scratch_bytes(call.problem, self.ctas)

    def _size_prefill(self, call: Described, variant: Variant) -> None:
        problem, sizes = call.problem, call.sizes
        tiles, most_ctas = most_tiles(problem, variant.rows, call.inputs, sizes), call.sms * variant.ctas_per_sm
        if variant.slots_per_cta:
            self.ctas = min(most_ctas, tiles * max(1, (sizes.top_k or sizes.most_keys) // variant.keys // 2))
            self.scratch_bytes = variant.scratch_bytes(problem, self.ctas)
        elif variant.persistent:
            self.ctas = min(tiles, most_ctas)
            # Tiles that are sorted by cost can be dealt out in advance. Others are drawn from a counter.
            all_bytes = sizes.batch * problem.kv_heads * sizes.most_keys * problem.key_bytes
            if tiles > self.ctas and (is_ragged(call.inputs, sizes) or all_bytes > 2 * SECTION_BYTES):
                self.scratch_bytes = COUNTER_BYTES
        else:
            self.ctas = tiles

    def run(self, addresses: list[int], scratch: int, stream: int) -> None:
        """`addresses` are OPERANDS' pointers up to `scratch`."""
        arguments = (*addresses, scratch if self.scratch_bytes else 0, self.settings)
        # An empty cache has no address. Nothing is read through its map.
        maps = [tensor_map(self.device, addresses[i] or addresses[0], *shape) for i, shape in enumerate(self.maps, 1)]
        self.kernel.launch(self.ctas, stream, (*maps, *arguments))
        if self.combine:
            self.combine.launch(2 * self.ctas, stream, arguments)


def is_ragged(inputs: Inputs, sizes: Sizes) -> bool:
    return sizes.batch > 1 and any(tensor is not None for tensor in inputs[4:8])


def most_tiles(problem: AttentionProblem, rows: int, inputs: Inputs, sizes: Sizes) -> int:
    """Whatever the lengths on the device are."""
    token_rows = problem.token_rows(rows)
    if inputs.cu_seqlens_q is None:
        return problem.kv_heads * sizes.batch * ceil_div(sizes.most_queries * token_rows, rows)
    return problem.kv_heads * ((sizes.queries * token_rows + sizes.batch * (rows - 1)) // rows)


def strides(tensor: Tensor) -> tuple[int, ...]:
    """A dimension of one element can have any stride, but TMA wants an aligned one."""
    return tuple(
        s if size > 1 and tensor.numel() else 16 for size, s in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _byte_strides(steps: tuple[int, ...], element_bytes: int) -> list[int]:
    """Between sequences or pages, tokens, and heads."""
    return [step * element_bytes for step in (0, *steps)[-4:-1]]


def _strides_of(call: Described) -> list[int]:
    inputs, q, scaled_v = call.inputs, call.inputs.q, call.problem.scaled_v
    chosen = None if inputs.gather_kv_indices is None else inputs.gather_kv_indices.unsqueeze(-2)
    found: list[int] = []
    for tensor in (*inputs[:4], chosen, inputs.v_descale if scaled_v else None):
        found += [0, 0, 0] if tensor is None else _byte_strides(strides(tensor), tensor.element_size())
    tokens, heads = q.shape[-3:-1]
    found += [*_byte_strides(call.out_strides, 2), 4 * heads * tokens * (q.dim() == 4), 4, 4 * tokens]
    for descale in (inputs.q_descale, inputs.k_descale, None if scaled_v else inputs.v_descale):
        found += (0, 0) if descale is None or is_uniform(descale) else descale.stride()
    return [*found, 0 if inputs.page_table is None else inputs.page_table.stride(0)]


def _numbers_of(call: Described, variant: Variant) -> list[float]:
    inputs, options, sizes = call.inputs, call.options, call.sizes
    window = [UNBOUNDED if side < 0 else min(side, UNBOUNDED) for side in (options.left, options.right)]
    return [
        *page_divisor(call.problem.page_size or 1),
        min(max(len(inputs.k) - 1, 0), 2**31 - 1),
        *(sizes.batch, sizes.most_queries, sizes.most_keys, sizes.top_k),
        *window,
        min(options.attention_chunk, UNBOUNDED),
        (SECTION_BYTES if variant.persistent else PLAIN_SECTION_BYTES) // call.problem.key_bytes,
        inputs.sinks is not None and inputs.sinks.dtype == torch.float32,
        inputs.q.dtype == FP8,
        sizes.scale,
        options.softcap,
    ]


def _map_shape(cache: Tensor, tma_keys: int) -> tuple[Extents, Extents, Extents]:
    """templates/attention/tma_loader.cu.j2 says how the kernel uses these dimensions. A map counts pairs of bytes."""
    width, step = (count * cache.element_size() // 2 for count in (cache.shape[-1], strides(cache)[-3]))
    return (width, tma_keys, 2**30, 2**30), (step, 8, 2**33), (64, tma_keys, 1, 1)
