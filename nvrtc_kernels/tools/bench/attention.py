"""Times attention beside FlashAttention-3, cuDNN and torch's FlashAttention-2."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ...errors import KernelError
from ...ops.attention import api
from ...quant.packed import TORCH_DTYPES
from .attention_cases import Case
from .floor import floor_us
from .timing import graph_us, host_us

# Several times what any of the libraries' rounding explains.
_WORST_ERROR = 2e-2
_CHECKED_QUERIES = 128
Contender = Callable[[], Tensor]


@dataclass(frozen=True)
class Cell:
    case: str
    dtype: str
    flops: float
    us: dict[str, float]  # by contender; for decode, the floor reads the cache's bytes
    errors: dict[str, float]  # relative, against fp32
    host_us: dict[str, float]


class Workload:
    """One case's random tensors, and each library's call on them."""

    def __init__(self, case: Case, dtype: torch.dtype) -> None:
        self.case = case
        random = partial(torch.randn, device="cuda", dtype=dtype)
        ragged = len(set(case.keys)) > 1
        tokens = (sum(case.keys),) if ragged else (len(case.keys), case.keys[0])
        q_tokens = (len(case.keys), case.queries) if case.queries else tokens
        self.q = random(*q_tokens, case.heads, case.head_dim)
        self.lengths = torch.tensor(case.keys, dtype=torch.int32, device="cuda")
        self.starts = torch.tensor([0, *accumulate(case.keys)], dtype=torch.int32, device="cuda") if ragged else None
        self.extra: dict[str, Any] = {"causal": case.causal}
        widths = case.head_dim, case.value_dim
        if case.absorbed:  # as in an engine, K and V are slices of one buffer
            self.buffers = [random(*tokens, case.kv_heads, sum(widths))]
            self.extra["qv"] = random(*q_tokens, case.heads, case.value_dim)
        else:
            self.buffers = [random(*tokens, case.kv_heads, width) for width in widths]
        if case.fp8:
            self.buffers = [buffer.to(torch.float8_e4m3fn) for buffer in self.buffers]
        self.k, self.v = self._split(self.buffers)

    def _split(self, buffers: list[Tensor]) -> tuple[Tensor, Tensor]:
        return buffers[0][..., : self.case.head_dim], buffers[-1][..., -self.case.value_dim :]

    def flash(self, library: Any, **options: object) -> Contender:
        """The call for any library with FlashAttention's interface."""
        tensors, options = (self.q, self.k, self.v), self.extra | options
        if self.case.queries:
            return partial(library.flash_attn_with_kvcache, *tensors, cache_seqlens=self.lengths, **options)
        if self.starts is None:
            return partial(library.flash_attn_func, *tensors, **options)
        longest = max(self.case.keys)
        return partial(library.flash_attn_varlen_func, *tensors, self.starts, self.starts, longest, longest, **options)

    def paged(self, page_size: int) -> Contender:
        """Ours, with the pages in random order."""
        pages = [buffer.view(-1, page_size, *buffer.shape[-2:]) for buffer in self.buffers]
        order = torch.randperm(len(pages[0]), device="cuda")
        k, v = self._split([buffer.view(torch.uint8)[order].view(buffer.dtype) for buffer in pages])
        table = order.argsort().int().view(len(self.lengths), -1)
        return partial(
            api.flash_attn_with_kvcache, self.q, k, v, cache_seqlens=self.lengths, page_table=table, **self.extra
        )

    def sdpa(self, backend: SDPBackend) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v))
        causal = self.case.causal and not self.case.queries
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.size(1) != k.size(1)).transpose(
                1, 2
            )

    def efficient(self) -> Contender:
        """torch's backend for wide heads. It has no groups of heads: decode gives it a group as queries of one head,
        and prefill gives it copies of K and V, which are not timed."""
        case, group = self.case, self.case.heads // self.case.kv_heads
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v))
        if case.queries:
            q = q.reshape(len(q), case.kv_heads, group, case.head_dim)
        else:
            k, v = (tensor.repeat_interleave(group, 1) for tensor in (k, v))

        def call() -> Tensor:
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                out = scaled_dot_product_attention(q, k, v, is_causal=case.causal and not case.queries)
            return out.flatten(1, 2)[:, None] if case.queries else out.transpose(1, 2)

        return call

    def peers(self) -> dict[str, Contender]:
        """Those that are installed and take this case."""
        peers = {}
        for module in ("flash_attn_interface", "fa3_fwd_interface"):
            if find_spec(module) and not self.case.fp8:
                peers["fa3"] = self.flash(import_module(module))
        if self.starts is None and self.case.queries <= 1 and not (self.case.absorbed or self.case.fp8):
            peers["cudnn"] = partial(self.sdpa, SDPBackend.CUDNN_ATTENTION)
            peers["fa2"] = partial(self.sdpa, SDPBackend.FLASH_ATTENTION)
            peers |= {"efficient": self.efficient()} if self.case.head_dim > 256 else {}
        return {name: call for name, call in peers.items() if _works(call)}

    def error(self, out: Tensor) -> float:
        """Over the last queries of the last sequence."""
        case = self.case
        keys, count = case.keys[-1], min(case.queries or case.keys[-1], _CHECKED_QUERIES)

        def last(tensor: Tensor, tokens: int) -> Tensor:
            return tensor.flatten(0, -3)[-tokens:].float()

        q, k, v = last(self.q, count), last(self.k, keys), last(self.v, keys)
        if case.absorbed:
            q, k = torch.cat([q, last(self.extra["qv"], count)], -1), torch.cat([k, v], -1)
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (case.kv_heads, -1)), k) * q.shape[-1] ** -0.5
        if case.causal:
            scores += scores.new_full((count, keys), -torch.inf).triu(keys - count + 1)
        exact = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
        return float((last(out, count) - exact).norm() / exact.norm())


def _works(call: Contender) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call()
    except RuntimeError:
        return False
    return True


def time_call(call: Contender, case: Case) -> float:
    return graph_us([call], at_least=6 if case.flops > 2e11 else 24, replays=7)


def measure(case: Case, dtype: str, *, host: bool = False) -> Cell:
    """Checks, then times, every contender."""
    torch.manual_seed(0)
    work = Workload(case, TORCH_DTYPES[dtype])
    contenders = {"ours": work.flash(api), **work.peers(), "ours, ver=3": work.flash(api, ver=3)}
    contenders |= {f"ours, pages of {size}": work.paged(size) for size in case.page_sizes}
    cell = Cell(case.name, dtype, case.flops, {}, {}, {})
    for name, call in contenders.items():
        cell.errors[name] = work.error(call())
        if not cell.errors[name] < _WORST_ERROR:
            raise KernelError(f"{name} is wrong for {case.name}: relative error {cell.errors[name]}")
        cell.us[name] = time_call(call, case)
    if case.queries:
        cell.us["floor"] = floor_us(sum(buffer.nbytes for buffer in work.buffers))
    if host:
        names = [name for name in contenders if "," not in name]
        cell.host_us.update(zip(names, host_us([contenders[name] for name in names], repeats=40), strict=True))
    return cell
