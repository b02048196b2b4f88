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
from ...quant.formats import ceil_div
from ...quant.packed import TORCH_DTYPES
from ..arguments import has_aligned_rows, has_aligned_strides, span_bytes
from ..tuning import Tuned, in_use
from .call import Inputs, Options, result_dtype, result_shapes
from .checks import FP8, describe, has_scaled_v
from .launch import UNBOUNDED, Described, Launch, Loaded, is_ragged, most_tiles, strides
from .merge import merge_kernel
from .plan import DECODE, GATE, band_of, band_of_decodes, choose_tiling, plan
from .problem import AttentionProblem
from .space import AttentionSpace
from .tilings import Tcgen05, Tiling

_REMEMBERED_CALLS = 4096
_V_DESCALE = Inputs._fields.index("v_descale")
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
def _load(problem: AttentionProblem, tiling: Tiling, device: int) -> Loaded:
    target = _target(device)
    variant = tiling.variant(problem, target)
    request = Request("attention", problem, target, _tuned(problem, device).excerpt)
    combine = Kernel(variant.combine, device, request) if variant.combine else None
    return Loaded(variant, Kernel(variant.program, device, request), combine)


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
        self.is_usable = all(_is_usable(name, inputs, self.dtype) for name in Inputs._fields)
        self.scaled_v = problem.scaled_v
        if self.is_empty or not self.is_usable:
            return
        _check_reach(inputs)
        self.out_is_usable = out is None or has_aligned_strides(out)
        self.spans = [0 if tensor is None else span_bytes(tensor) for tensor in (*inputs[:4], out)]
        tokens, heads, width = self.out_shape[-3:]
        dense = (tokens * heads * width, heads * width, width, 1)[-len(self.out_shape) :]
        sms = max(1, _target(self.device).sms - options.sm_margin)
        call = Described(problem, inputs, options, sizes, dense if out is None else out.stride(), sms)
        self.launches = [Launch(call, _load(problem, tiling, self.device), _longest(call))] if tiling else _choose(call)
        # The launches run one after the other, so they can have the same scratch memory.
        self.scratch_bytes = max(launch.scratch_bytes for launch in self.launches)

    def run(self, inputs: Inputs, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
        q = inputs.q
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
        v_scales = 0
        if self.scaled_v:
            v_scales, addresses[_V_DESCALE] = addresses[_V_DESCALE], 0
        if not self.is_empty:
            if not self.is_usable or (addresses[0] | addresses[1] | addresses[2] | addresses[3] | v_scales) % 16:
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

        scratch = q.new_empty(self.scratch_bytes, dtype=torch.uint8) if self.scratch_bytes else None
        addresses += v_scales, out.data_ptr(), 0 if lse is None else lse.data_ptr()
        stream, scratch_address = current_stream(self.device), 0 if scratch is None else scratch.data_ptr()
        for launch in self.launches:
            launch.run(addresses, scratch_address, stream)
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
    for name in ("k", "v", "v_descale")[: 2 + has_scaled_v(inputs)]:
        kv = getattr(inputs, name)
        if (step := max(strides(kv)[-3 if table is None else 0 : -2]) * kv.element_size()) >= 2**31:
            raise UnsupportedError(f"{name}'s pages or tokens lie {step} bytes apart; the limit is 2 GiB")
    if table is not None and span_bytes(table) > 2**34:
        raise UnsupportedError(f"page_table spans {span_bytes(table)} bytes; the limit is 16 GiB")


def _longest(call: Described) -> int:
    """The most queries that a sequence is likely to have. Without a hint, each of the others may have just one."""
    sizes = call.sizes
    if call.problem.sparse or call.inputs.cu_seqlens_q is None:
        return 1 if call.problem.sparse else sizes.most_queries
    longest = min(call.options.max_seqlen_q or sizes.queries - sizes.batch + 1, sizes.queries)
    return max(longest, ceil_div(sizes.queries, sizes.batch))


def _choose(call: Described) -> list[Launch]:
    """One launch, or one for a batch's decodes and one for its prefills."""
    problem, inputs, options, sizes = call[:4]
    device, longest = inputs.q.get_device(), _longest(call)
    target, keys = _target(device), sizes.top_k or sizes.most_keys
    # Decode's tile scheduler counts its steps in 32 bits. Under a wrong hint, it gets every tile.
    is_decode = problem.sparse or longest * problem.heads_per_kv <= max(DECODE)
    tiles = most_tiles(problem, 16, inputs, sizes) if is_decode else sizes.batch * problem.kv_heads
    may_split = options.num_splits != 1 and tiles * (keys // 16 + 4) < 2**31
    masked = options.left >= 0 or options.right >= 0 or options.attention_chunk > 0

    def tiling_of(band: str) -> Tiling:
        return choose_tiling(problem, target, band, _tuned(problem, device).choices, partial(_is_admitted, device))

    band = partial(band_of, problem, target, sizes.batch, sizes.queries, longest, keys, may_split, masked)
    if not isinstance(tiling := tiling_of(band()), Tcgen05):  # which cannot split, but is the faster by far
        tiling = tiling_of(band(is_ragged(inputs, sizes)))
    main = _load(problem, tiling, device)
    is_even = sizes.batch == 1 or (inputs.seqused_q is None and longest * sizes.batch == sizes.queries)
    if is_even or main.combine or not may_split or not (beside := band_of_decodes(problem, target)):
        return [Launch(call, main, longest)]
    decode = _load(problem, tiling_of(beside), device)
    most = decode.variant.rows // problem.heads_per_kv
    return [Launch(call, decode, 1, range(most + 1)), Launch(call, main, longest, range(most + 1, UNBOUNDED))]


def _has_rows(name: str, inputs: Inputs) -> bool:
    """Whether the kernels read this input 16 bytes at a time."""
    return name in ("q", "k", "v", "qv") or (name == "v_descale" and has_scaled_v(inputs))


def _wanted_dtype(name: str, inputs: Inputs, dtype: torch.dtype) -> torch.dtype:
    tensor: Tensor = getattr(inputs, name)
    if name in ("q", "qv") and tensor.dtype == FP8 and inputs.qv is not None:
        return dtype
    return torch.float32 if name == "sinks" and tensor.dtype != dtype else tensor.dtype


def _is_usable(name: str, inputs: Inputs, dtype: torch.dtype) -> bool:
    """Whether the kernels can read an input with its strides and its dtype."""
    if (tensor := getattr(inputs, name)) is None:
        return True
    if tensor.dtype != _wanted_dtype(name, inputs, dtype):
        return False
    if _has_rows(name, inputs):
        return has_aligned_strides(tensor)
    if name == "gather_kv_valid_length":
        return bool(tensor.is_contiguous())
    return bool(name.endswith("descale") or tensor.shape[-1] <= 1 or tensor.stride(-1) == 1)


def _usable_copies(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    def usable(name: str, tensor: Tensor | None) -> Tensor | None:
        is_aligned = tensor is None or not _has_rows(name, inputs) or has_aligned_rows(tensor)
        if tensor is None or (is_aligned and _is_usable(name, inputs, dtype)):
            return tensor
        return tensor.new_empty(tensor.shape, dtype=_wanted_dtype(name, inputs, dtype)).copy_(tensor.detach())

    return Inputs._make(map(usable, Inputs._fields, inputs))
