"""Launches the append on CUDA tensors that are already checked."""

import math
from functools import cache

import torch
from torch import Tensor

from ....jit import driver
from ....jit.launch import Kernel
from ....jit.request import Request
from ....jit.streams import current_stream
from ....quant.formats import ceil_div
from ....quant.packed import TORCH_DTYPES
from ...arguments import has_aligned_rows
from ..call import Inputs
from ..checks import FP8, is_uniform
from ..plan import append_program
from ..problem import AttentionProblem
from .call import Additions, Update


@cache
def append_kernel(problem: AttentionProblem, device: int) -> Kernel:
    target = driver.device_target(device)
    return Kernel(append_program(problem, target), device, Request("attention", problem, target))


def launch_append(inputs: Inputs, more: Additions, update: Update, slot_rows: int) -> tuple[Tensor, Tensor]:
    """Returns the queries, and the extents that APPEND_OPERANDS describes."""
    problem, dtype, device = update.problem, TORCH_DTYPES[update.problem.dtype], inputs.q.get_device()
    kernel, cos, table = append_kernel(problem, device), more.rotary_cos, _dense_rows(inputs.page_table)
    q = None if cos is None else _aligned(inputs.q, dtype)
    rotated = None if q is None else q.new_empty(q.shape)
    k, v = (None if each is None else _aligned(each, dtype) for each in more[:2])
    caches = [None if k is None else _aligned(cache, cache.dtype) for cache in inputs[1:3]]
    tables = [_dense_rows(each if each is None or each.dtype != FP8 else each.to(dtype)) for each in more[2:4]]
    descales = inputs[10:12] if more.k is not None and more.k.dtype != FP8 else (None, None)
    q_starts, new_starts, *integers = map(_dense_rows, (inputs.cu_seqlens_q, more[4], inputs.seqused_k, *more[5:]))
    queries, news = _tokens(q, q_starts), _tokens(k, new_starts)
    extents = inputs.q.new_empty(2 * update.batch + 1, dtype=torch.int32)

    operands = [*queries, *news, *map(_address, (q, k, v, *caches))]
    operands += [stride for rows in (q, k, v, *caches) for stride in _byte_strides(rows)]
    operands += map(_address, (*integers, table, *tables, *descales, rotated, extents))
    operands += map(_row_stride, tables)
    operands += [s for each in descales for s in ((0, 0) if each is None or is_uniform(each) else each.stride())]
    positions, half = (0, 0) if cos is None else cos.shape
    operands += _row_stride(table), positions, update.batch, problem.heads, problem.kv_heads, update.length
    operands += update.capacity, update.slots, slot_rows, problem.page_size, min(len(inputs.k), 2**31 - 1), 2 * half
    operands += update.interleaved, cos is not None and cos.dtype == torch.float32, update.masked
    pieces = sum(each.numel() // 8 for each in (q, k, v) if each is not None) + update.batch
    kernel.launch(ceil_div(pieces, kernel.program.threads), current_stream(device), operands)
    for own, written in zip(inputs[1:3], caches, strict=True):
        if written is not None and written is not own:
            own.copy_(written)
    return inputs.q if rotated is None else rotated, extents


def _aligned(rows: Tensor, dtype: torch.dtype) -> Tensor:
    is_usable = rows.dtype == dtype and has_aligned_rows(rows)
    return rows if is_usable else rows.new_empty(rows.shape, dtype=dtype).copy_(rows)


def _dense_rows(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or not tensor.dim() or tensor.stride(-1) == 1 else tensor.contiguous()


def _tokens(rows: Tensor | None, starts: Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if rows is None else (_address(starts), math.prod(rows.shape[:-2]), rows.shape[-3])


def _byte_strides(rows: Tensor | None) -> list[int]:
    return [0, 0, 0] if rows is None else [stride * rows.element_size() for stride in (0, *rows.stride())[-4:-1]]


def _row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
