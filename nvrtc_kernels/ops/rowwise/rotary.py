"""The norms of q's and k's heads, rotary and the cache write as one op, for the engine plugins.

It writes a cache that tracers cannot see, so an engine calls it inside an opaque op of its own.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.launch import Kernel
from ...jit.request import Request
from ...jit.streams import current_stream
from ...jit.target import Target
from ...quant.formats import ceil_div, dtype_name
from ..arguments import address_of, check_tensor, dense, has_aligned_rows
from ..gemm.tma import serving_target
from .plan import RotaryProblem, rotary_programs
from .runner import usable_rows

FP8 = torch.float8_e4m3fn
_MOST = 2**31 - 1  # slots in a cache, and tokens times heads


class Rotary(NamedTuple):
    head_dim: int
    table: Tensor  # [positions, rotary_dim]: the cosines, and then the sines
    interleaved: bool = False
    q_weight: Tensor | None = None  # of the norms, which come before rotary; both or neither
    k_weight: Tensor | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    sines: Tensor | None = None  # as transformers has them: this and the table of cosines have an entry for each column


class Cache(NamedTuple):
    k: Tensor  # [pages, page_size, heads, head_dim]
    v: Tensor
    slots: Tensor  # page * page_size + offset, for the first tokens. One outside the cache stores nothing.
    k_scale: Tensor | None = None  # an FP8 cache holds the values divided by these
    v_scale: Tensor | None = None


def rotate(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, rotary: Rotary, into: Cache | None = None
) -> tuple[Tensor, Tensor]:
    """q, k and v are [tokens, heads * head_dim]. Gives the new q and k; with a cache, k goes there and has no rows.

    Without positions, the tables have a row for each token.
    """
    _check(q, k, v, positions, rotary, into)
    return (launch_rotary if q.is_cuda else _reference)(q, k, v, positions, rotary, into)


def _check(q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, rotary: Rotary, into: Cache | None) -> None:
    dim, table, device, floats = rotary.head_dim, rotary.table, q.device, (q.dtype, torch.float32)
    RotaryProblem(dim, dtype_name(q.dtype))
    for name, tensor, like in (("q", q, q), ("k", k, k), ("v", v, k)):
        check_tensor(name, tensor, (len(q), like.shape[-1] // dim * dim), (q.dtype,), device)
    if positions is not None:
        check_tensor("positions", positions, (len(q),), (torch.int64,), device)
    if rotary.sines is not None:
        check_tensor("the sines", rotary.sines, table.shape, (table.dtype,), device)
        if rotary.interleaved:
            raise ValueError("interleaved rotary takes one table, with an entry for each pair of columns")
    check_tensor("the rotary table", table, (len(table), min(table.shape[-1] // 16 * 16, dim)), floats, device)
    if rotary.q_weight is not None:
        check_tensor("q's norm weight", rotary.q_weight, (dim,), floats, device)
        check_tensor("k's norm weight", rotary.k_weight, (dim,), (rotary.q_weight.dtype,), device)  # type: ignore[arg-type]
    if (q.numel() + 2 * k.numel()) // dim > _MOST:
        raise ValueError(f"the call has more than {_MOST} tokens times heads")
    if into is None:
        return
    check_tensor("the slot mapping", into.slots, (min(len(into.slots), len(q)),), (torch.int64,), device)
    for name, pages, scale in (("k", into.k, into.k_scale), ("v", into.v, into.v_scale)):
        shape = *into.k.shape[:2], k.shape[1] // dim, dim
        check_tensor(f"the cache of {name}", pages, shape, (FP8 if into.k.dtype == FP8 else q.dtype,), device)
        if pages.dtype == FP8:
            check_tensor(f"the scale of {name}", scale, (), (torch.float32,), device)  # type: ignore[arg-type]
        if not has_aligned_rows(pages) or shape[0] * shape[1] > _MOST:
            raise ValueError(f"the cache of {name} must have dense, 16-byte aligned rows, and at most {_MOST} slots")


@torch.no_grad()
def _reference(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, rotary: Rotary, into: Cache | None
) -> tuple[Tensor, Tensor]:
    positions = torch.arange(len(q)) if positions is None else positions
    known = (positions >= 0) & (positions < len(rotary.table))
    tables = rotary.table.chunk(2, 1) if rotary.sines is None else (rotary.table, rotary.sines)
    chosen = [each[positions * known].double().where(known[:, None], torch.nan)[:, None] for each in tables]
    cos, sin = ((each, each) if rotary.sines is None else each.chunk(2, -1) for each in chosen)
    width = rotary.table.shape[1]
    halves = (slice(0, width, 2), slice(1, width, 2)), (slice(width // 2), slice(width // 2, width))
    first, second = halves[not rotary.interleaved]

    def heads_of(x: Tensor) -> Tensor:
        return x.double().reshape(len(x), x.shape[1] // rotary.head_dim, rotary.head_dim)

    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is not None:
            x = x * (x.square().mean(-1, keepdim=True) + rotary.eps).rsqrt() * (weight.double() + rotary.weight_offset)
        a, b = x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]
        return x

    new_q, new_k = turned(heads_of(q), rotary.q_weight), turned(heads_of(k), rotary.k_weight)
    if into is not None:
        page_size = into.k.shape[1]
        (tokens,) = ((into.slots >= 0) & (into.slots < len(into.k) * page_size)).nonzero(as_tuple=True)
        for pages, rows, scale in ((into.k, new_k, into.k_scale), (into.v, heads_of(v), into.v_scale)):
            stored = (rows / scale).clamp(-448, 448) if pages.dtype == FP8 and scale is not None else rows
            pages[into.slots[tokens] // page_size, into.slots[tokens] % page_size] = stored[tokens].to(pages.dtype)
    return new_q.flatten(1).to(q.dtype), new_k[: 0 if into else None].flatten(1).to(q.dtype)


@cache
def rotary_kernel(head_dim: int, dtype: torch.dtype, device: int, target: Target | None = None) -> tuple[Kernel, int]:
    """With the heads that one CTA takes."""
    problem, target = RotaryProblem(head_dim, dtype_name(dtype)), target or serving_target(device)
    (program,) = rotary_programs(problem, target)
    return Kernel(program, device, Request("rotary", problem, target.plain)), program.threads // problem.lanes


def launch_rotary(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None,
    rotary: Rotary,
    into: Cache | None,
    target: Target | None = None,
) -> tuple[Tensor, Tensor]:
    """`target` overrules the TMA gate."""
    device, tokens, heads, kv_heads = q.get_device(), len(q), *(x.shape[1] // rotary.head_dim for x in (q, k))
    kernel, heads_per_cta = rotary_kernel(rotary.head_dim, q.dtype, device, target)
    outputs = q.new_empty(q.shape), k.new_empty(0 if into else tokens, k.shape[1])
    if not q.numel():
        return outputs
    inputs, strides = zip(*map(usable_rows, (q, k, v)), strict=True)
    tables = rotary.q_weight, rotary.k_weight, rotary.table, rotary.sines
    constants = [None if each is None else dense(each) for each in tables]
    positions, slots = positions if positions is None else positions.contiguous(), into and into.slots.contiguous()
    operands: list[float] = [*map(address_of, inputs), *strides, *map(address_of, (*outputs, *constants, positions))]
    operands += len(rotary.table), 0 if slots is None else slots.data_ptr() or q.data_ptr()  # an empty one is not read
    if into:
        for pages in into[:2]:
            operands += pages.data_ptr(), *(step * pages.element_size() for step in pages.stride()[:3])
        operands += map(address_of, into[3:] if into.k.dtype == FP8 else (None, None))
        operands += len(into.k) * into.k.shape[1], into.k.shape[1], len(into.slots)
    else:
        operands += [0] * 13
    operands += tokens, heads, kv_heads, rotary.table.shape[1], rotary.interleaved
    operands += (each is not None and each.dtype == torch.float32 for each in (rotary.table, rotary.q_weight))
    rows = tokens * (heads + kv_heads * (2 if into else 1))
    kernel.launch(ceil_div(rows, heads_per_cta), current_stream(device), (*operands, rotary.eps, rotary.weight_offset))
    return outputs
