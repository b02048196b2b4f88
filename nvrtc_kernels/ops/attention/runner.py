"""Launches attention on CUDA tensors. Checks and planning happen once for each kind of call."""

from functools import cache, partial

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...jit import driver
from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...jit.target import Target
from ...jit.tensor_map import Extents, tensor_map
from ...quant.formats import ceil_div
from ...quant.packed import TORCH_DTYPES
from ..arguments import has_aligned_rows, has_aligned_strides, span_bytes
from ..tuning import Tuned, in_use
from .call import Inputs, Options, result_dtype, result_shapes
from .checks import FP8, Sizes, describe, is_uniform
from .merge import merge_kernel
from .operands import OPERANDS, page_divisor
from .plan import GATE, band_of, choose_tiling, plan
from .problem import MAX_LENGTH, AttentionProblem
from .space import AttentionSpace
from .tilings import Tiling, Variant

_REMEMBERED_CALLS = 4096
_UNBOUNDED = 2 * MAX_LENGTH
# Heads take turns in sections whose K and V have about this many bytes, so that they stay in L2.
SECTION_BYTES = 24 << 20
_calls: dict[object, "Call"] = {}


@cache
def _target(device: int) -> Target:
    return driver.device_target(device)


@cache
def _is_admitted(device: int) -> bool:
    """Asked once, so that a process's results do not change when a validation ends."""
    return GATE.admits(device)


@cache
def _tuned(problem: AttentionProblem, device: int) -> Tuned[Tiling]:
    return in_use(AttentionSpace, problem, _target(device), device)


@cache
def _load(problem: AttentionProblem, tiling: Tiling, device: int) -> tuple[Variant, Kernel, Kernel | None]:
    target = _target(device)
    variant = tiling.variant(problem, target)
    request = Request("attention", problem, target, _tuned(problem, device).excerpt)
    combine = Kernel(variant.combine, device, request) if variant.combine else None
    return variant, Kernel(variant.program, device, request), combine


def preload(problem: AttentionProblem, device: int) -> None:
    """Loads every kernel that a call of this problem can get, and its merge_state."""
    kernels = plan(problem, _target(device))
    for tiling in (*kernels.tilings(), *_tuned(problem, device).choices.values()):
        if tiling != kernels.gated_prefill or _is_admitted(device):
            _load(problem, tiling, device)
    merge_kernel(problem.value_dim, TORCH_DTYPES[problem.dtype], device)


def run(inputs: Inputs, options: Options, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    try:
        kind = options, *[t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in (*inputs, out)]
        call = _calls.get(kind)
    except (AttributeError, TypeError):
        describe(inputs, options, out)  # names the argument that has the wrong type
        raise
    if call is None:
        if len(_calls) >= _REMEMBERED_CALLS:
            _calls.clear()
        call = _calls[kind] = Call(inputs, options, out)
    return call.run(inputs, out)


class Call:
    """Everything about a launch that its tensors' shapes, strides and dtypes and its options decide."""

    def __init__(self, inputs: Inputs, options: Options, out: Tensor | None, tiling: Tiling | None = None) -> None:
        """`tiling` overrides the plan, for tuning."""
        problem, sizes = describe(inputs, options, out)
        self.options, self.device, self.dtype = options, inputs.q.get_device(), result_dtype(inputs.q, out)
        self.out_shape, self.lse_shape = result_shapes(inputs.q, inputs.v)
        self.has_gaps = inputs.seqused_q is not None or not sizes.batch
        self.is_empty = not (sizes.batch and sizes.queries)
        self.is_usable = all(_is_usable(index, tensor, self.dtype) for index, tensor in enumerate(inputs))
        if self.is_empty or not self.is_usable:
            return
        _check_reach(inputs)
        self.out_is_usable = out is None or has_aligned_strides(out)
        self.spans = [0 if tensor is None else span_bytes(tensor) for tensor in (*inputs[:4], out)]
        target = _target(self.device)
        tiling = tiling or _choose(problem, target, inputs, options, sizes)
        variant, self.kernel, self.combine = _load(problem, tiling, self.device)
        section_keys = self._size_grid(problem, variant, inputs, sizes, max(1, target.sms - options.sm_margin))
        self.settings = _settings(inputs, options, sizes, out, self.out_shape, section_keys)
        self.maps = [(span_bytes(kv), *_map_shape(kv, variant.tma_keys)) for kv in inputs[1:3] if variant.tma_keys]

    def _size_grid(self, problem: AttentionProblem, variant: Variant, inputs: Inputs, sizes: Sizes, sms: int) -> int:
        """Sets the grid and its scratch memory. Returns the keys in a section of heads."""
        tiles = _most_tiles(problem.heads // variant.packs, variant.rows, inputs, sizes) * variant.packs
        self.scratch_bytes, self.needs_counter = 0, False
        section_keys = SECTION_BYTES // problem.key_bytes
        if self.combine:
            key_blocks = ceil_div(sizes.most_keys, variant.keys)
            if key_blocks <= 4:  # a second kernel would cost more than splitting gains
                self.combine, key_blocks = None, 1
            most_workers = max(1, sms * variant.ctas_per_sm // variant.ctas_per_worker)
            workers = min(most_workers, tiles // variant.ctas_per_worker * key_blocks)
            self.ctas = workers * variant.ctas_per_worker
            self.scratch_bytes = variant.scratch_bytes(problem, self.ctas) if self.combine else 0
        elif not variant.persistent:
            self.ctas = tiles
        else:
            self.ctas = min(tiles, sms * variant.ctas_per_sm)
            # Tiles that are sorted by cost can be dealt out in advance. Others are taken from a counter.
            all_keys = sizes.batch * problem.kv_heads * sizes.most_keys
            is_ragged = sizes.batch > 1 and any(tensor is not None for tensor in inputs[4:8])
            self.needs_counter = tiles > self.ctas and (is_ragged or all_keys > 2 * section_keys)
            if not self.needs_counter:
                return _UNBOUNDED
        return section_keys

    def run(self, inputs: Inputs, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
        q = inputs.q
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
        if not self.is_empty:
            if not self.is_usable or (addresses[0] | addresses[1] | addresses[2] | addresses[3]) % 16:
                return run(_usable_copies(inputs, self.dtype), self.options, out)
            if out is not None and not self._can_write(out.data_ptr(), addresses):
                result, lse = run(inputs, self.options, out.clone(memory_format=torch.contiguous_format))
                return out.copy_(result), lse
        lse = q.new_empty(self.lse_shape, dtype=torch.float32) if self.options.return_lse else None
        if self.has_gaps:  # rows that belong to no sequence
            out = q.new_zeros(self.out_shape, dtype=self.dtype) if out is None else out
            lse = lse if lse is None else lse.fill_(-torch.inf)
        elif out is None:
            out = q.new_empty(self.out_shape, dtype=self.dtype)
        if self.is_empty:
            return out, lse

        scratch = None
        if self.scratch_bytes:
            scratch = q.new_empty(self.scratch_bytes // 2)
        elif self.needs_counter:
            scratch = q.new_zeros(2)
        arguments = (
            *addresses,
            out.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
            self.settings,
        )
        # An empty cache has no address. Nothing is read through its map.
        maps = [tensor_map(self.device, addresses[i] or addresses[0], *shape) for i, shape in enumerate(self.maps, 1)]
        stream = current_stream(self.device)
        self.kernel.launch(self.ctas, stream, (*maps, *arguments))
        if self.combine:
            self.combine.launch(2 * self.ctas, stream, arguments)
        return out, lse

    def _can_write(self, start: int, addresses: list[int]) -> bool:
        end = start + self.spans[4]
        for index in range(4):
            if addresses[index] < end and start < addresses[index] + self.spans[index]:
                return False
        return self.out_is_usable and start % 16 == 0


def _check_reach(inputs: Inputs) -> None:
    """The kernels' inner loops use 32 bits for these."""
    table = inputs.page_table
    for name, kv in (("k", inputs.k), ("v", inputs.v)):
        if (step := max(_strides(kv)[-3 if table is None else 0 : -2]) * kv.element_size()) >= 2**31:
            raise UnsupportedError(f"{name}'s pages or tokens lie {step} bytes apart; the limit is 2 GiB")
    if table is not None and span_bytes(table) > 2**34:
        raise UnsupportedError(f"page_table spans {span_bytes(table)} bytes; the limit is 16 GiB")


def _choose(problem: AttentionProblem, target: Target, inputs: Inputs, options: Options, sizes: Sizes) -> Tiling:
    longest = sizes.most_queries
    if inputs.cu_seqlens_q is not None:
        longest = max(min(options.max_seqlen_q or 0, longest), ceil_div(sizes.queries, sizes.batch))
    keys = sizes.most_keys // (sizes.batch if inputs.k.dim() == 3 else 1)
    # The split-KV tile scheduler counts its steps in 32 bits.
    steps = problem.kv_heads * _most_tiles(problem.heads_per_kv, 16, inputs, sizes) * (sizes.most_keys // 16 + 4)
    may_split = options.num_splits != 1 and steps < 2**31
    masked = options.left >= 0 or options.right >= 0 or options.attention_chunk > 0
    band = band_of(problem, target, sizes.batch, sizes.queries, longest, keys, may_split, masked)
    device = inputs.q.get_device()
    return choose_tiling(problem, target, band, _tuned(problem, device).choices, partial(_is_admitted, device))


def _most_tiles(pack: int, rows: int, inputs: Inputs, sizes: Sizes) -> int:
    """Of one pack of heads, whatever the lengths on the device are."""
    if inputs.cu_seqlens_q is None:
        return sizes.batch * ceil_div(sizes.most_queries * pack, rows)
    return (sizes.queries * pack + sizes.batch * (rows - 1)) // rows


def _is_usable(index: int, tensor: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether the kernels can read input `index` with these strides and this dtype."""
    name = Inputs._fields[index]
    if tensor is None or name.endswith("descale"):
        return True
    if name in ("q", "k", "v", "qv"):
        return has_aligned_strides(tensor) and (name in "kv" or tensor.dtype != FP8)
    return (tensor.shape[-1] <= 1 or tensor.stride(-1) == 1) and tensor.dtype in (torch.int32, torch.float32, dtype)


def _usable_copies(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    def usable(index: int, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or (_is_usable(index, tensor, dtype) and (index > 3 or has_aligned_rows(tensor))):
            return tensor
        wanted = {"q": dtype, "qv": dtype, "sinks": torch.float32}.get(Inputs._fields[index], tensor.dtype)
        return tensor.new_empty(tensor.shape, dtype=wanted).copy_(tensor.detach())

    return Inputs._make(usable(index, tensor) for index, tensor in enumerate(inputs))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """A dimension of one element can have any stride, but TMA wants an aligned one."""
    return tuple(
        s if size > 1 and tensor.numel() else 16 for size, s in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _byte_strides(strides: tuple[int, ...], element_bytes: int) -> list[int]:
    """Between sequences or pages, tokens, and heads."""
    return [stride * element_bytes for stride in (0, *strides)[-4:-1]]


def _settings(
    inputs: Inputs, options: Options, sizes: Sizes, out: Tensor | None, out_shape: tuple[int, ...], section_keys: int
) -> bytes:
    """The `shared` fields of OPERANDS."""
    tokens, heads, width = out_shape[-3:]
    dense = (tokens * heads * width, heads * width, width, 1)[-len(out_shape) :]
    strides: list[int] = []
    for tensor in inputs[:4]:
        strides += [0, 0, 0] if tensor is None else _byte_strides(_strides(tensor), tensor.element_size())
    strides += _byte_strides(dense if out is None else out.stride(), 2)
    strides += [4 * heads * tokens * (len(out_shape) == 4), 4, 4 * tokens]
    for descale in inputs[9:12]:
        strides += (0, 0) if descale is None or is_uniform(descale) else descale.stride()
    strides.append(0 if inputs.page_table is None else inputs.page_table.stride(0))
    window = [_UNBOUNDED if side < 0 else min(side, _UNBOUNDED) for side in (options.left, options.right)]
    float_sinks = inputs.sinks is not None and inputs.sinks.dtype == torch.float32
    pages = page_divisor(inputs.k.shape[1] if inputs.page_table is not None else 1)
    numbers = (
        *pages,
        sizes.batch,
        sizes.most_queries,
        sizes.most_keys,
        *window,
        min(options.attention_chunk, _UNBOUNDED),
    )
    return OPERANDS.packer.pack(*strides, *numbers, section_keys, float_sinks, sizes.scale, options.softcap)


def _map_shape(cache: Tensor, tma_keys: int) -> tuple[Extents, Extents, Extents]:
    """KeyLoader in templates/attention/producer.cu.j2 says how the kernel uses these dimensions."""
    return (cache.shape[-1], tma_keys, 2**30, 2**30), (_strides(cache)[-3], 8, 2**33), (64, tma_keys, 1, 1)
