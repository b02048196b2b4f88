"""Random calls that append to a cache, and what they must leave in it. It shares no code with the library."""

from copy import copy
from dataclasses import dataclass, field
from itertools import accumulate

import torch

import nvrtc_kernels as nk
from tests.support.attention_oracle import FP8, NAN, Case


@dataclass
class Append:
    """The cache is NaN wherever no key is, the left padding and a margin around it included."""

    queries: list
    cached: list  # with the padding
    added: list = None
    heads: tuple = (4, 2)
    dims: tuple = (64, 64)
    page_size: int = 0
    rotary_dim: int = 0
    interleaved: bool = True
    tables: torch.dtype = None
    positions: list = None
    shuffled: bool = False  # whether there is a cache_batch_idx
    paddings: list = None
    ragged: bool = False
    fp8: bool = False
    heads_first: bool = False  # in the cache's memory
    dtype: torch.dtype = torch.float16
    device: str = "cpu"
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        batch, (kv_heads, width) = len(self.queries), (self.heads[1], sum(self.dims))
        self.ends = [old + new for old, new in zip(self.cached, self.added or [0] * batch, strict=True)]
        self.starts = self.paddings or [0] * batch
        lengths = [end - start for start, end in zip(self.starts, self.ends, strict=True)]
        self.case = Case(self.queries, lengths, self.heads, self.dims, dtype=self.dtype, fp8=self.fp8)
        self.case.options = self.options
        self.slots = torch.randperm(2 * batch)[:batch].tolist() if self.shuffled else list(range(batch))
        size, slots = self.page_size or max(self.ends) + 2, batch * (1 + self.shuffled)
        self.table = torch.randperm(slots * (pages := max(self.ends) // size + 1)).view(slots, pages).int()
        self.table = self.table if self.page_size else torch.arange(slots)[:, None]
        self.before = torch.full((self.table.numel() + 2, size, kv_heads, width), NAN).to(self.case.kv[0].dtype)
        for b, keys in enumerate(self.case.kv):
            self.before[self.places(b, self.starts[b], self.cached[b])] = keys[: self.cached[b] - self.starts[b]]
        self.news = [torch.randn(count, kv_heads, width).to(self.dtype) for count in self.added or ()]
        angles = 6.3 * torch.rand(max(self.ends) + max(self.queries) + 9, self.rotary_dim // 2)
        self.cos, self.sin = torch.cat([angles.cos(), angles.sin()], 1).to(self.tables or self.dtype).tensor_split(2, 1)

    def places(self, b, first, end):
        keys, size = torch.arange(first, end), self.before.shape[1]
        return 1 + self.table[self.slots[b], keys // size].long(), keys % size

    def turned(self, x, b, steps):
        """As complex numbers."""
        x, half, rows = x.double().clone(), self.rotary_dim // 2, (self.positions or self.cached)[b] + steps
        real = torch.arange(half) * (1 + self.interleaved)
        imaginary = real + (1 if self.interleaved else half)
        turn = torch.complex(self.cos[rows].double(), self.sin[rows].double())[:, None]
        z = torch.complex(x[..., real], x[..., imaginary]) * turn
        x[..., real], x[..., imaginary] = z.real, z.imag
        return x

    def arguments(self):
        """The whole buffer of the caches; then q and the two caches; then the rest."""

        def ints(values):
            return values and torch.tensor(values, dtype=torch.int32)

        join, d = torch.cat if self.ragged else torch.stack, self.dims[0]
        buffer = self.before.to(self.device, copy=True)
        buffer = buffer.transpose(1, 2).contiguous().transpose(1, 2) if self.heads_first else buffer
        given = {"cache_seqlens": ints(self.cached), "cache_leftpad": ints(self.paddings)} | self.case.extra
        given |= {"page_table": self.table} if self.page_size else {}
        given |= {"cache_batch_idx": ints(self.slots)} if self.shuffled else {}
        given |= {"cu_seqlens_q": ints([0, *accumulate(self.queries)])} if self.ragged else {}
        given |= {"cu_seqlens_k_new": ints([0, *accumulate(self.added)])} if self.ragged and self.added else {}
        given |= {"rotary_seqlens": ints(self.positions)} if self.positions else {}
        given |= {"rotary_cos": self.cos, "rotary_sin": self.sin} if self.rotary_dim else {}
        given = {name: value.to(self.device) for name, value in given.items() if value is not None}
        if self.added:
            new = join(self.news).to(self.device)
            given |= {"k": new[..., :d], "v": new[..., d:], "rotary_interleaved": self.interleaved}
        tensors = join(self.case.q).to(self.device), buffer[1:-1, ..., :d], buffer[1:-1, ..., d:]
        return buffer, tensors, given | self.options

    def check_cache(self, buffer):
        after, untouched, d = (
            buffer.cpu().contiguous(),
            torch.ones(self.before.shape[:2], dtype=torch.bool),
            self.dims[0],
        )
        for b, new in enumerate(self.news):
            exact, places = self.turned(new, b, torch.arange(len(new))), self.places(b, self.cached[b], self.ends[b])
            if self.fp8:
                exact[..., :d] /= self.case.extra["k_descale"][b, :, None]
                exact[..., d:] /= self.case.extra["v_descale"][b, :, None]
            info = torch.finfo(FP8 if self.fp8 else self.dtype)
            half_step = info.eps / 2 * exact.abs().clamp(min=info.tiny).log2().floor().exp2()
            assert ((after[places].double() - exact).abs() <= half_step + 1e-6).all()
            untouched[places] = False
        assert torch.equal(after.view(torch.uint8)[untouched], self.before.view(torch.uint8)[untouched])
        return after

    def check(self, buffer, out, lse=None):
        """Attention is judged on the keys as they were stored, once those have passed."""
        after, case = self.check_cache(buffer), copy(self.case)
        case.kv = [after[self.places(b, start, self.ends[b])] for b, start in enumerate(self.starts)]
        moves = any(self.options.get(mask) for mask in ("causal", "window_size", "attention_chunk"))
        case.q = [self.turned(q, b, moves * torch.arange(len(q))).to(self.dtype) for b, q in enumerate(case.q)]
        if not self.ragged:
            out, lse = out.flatten(0, 1), None if lse is None else lse.transpose(0, 1).flatten(1)
        case.check(out.cpu())
        if lse is not None:  # a query near a tie may round the other way
            torch.testing.assert_close(lse.cpu().double(), case.expected()[1], rtol=0, atol=torch.finfo(self.dtype).eps)

    def verify(self, function=nk.flash_attn_with_kvcache):
        buffer, tensors, given = self.arguments()
        out = tensors[0].new_full((*tensors[0].shape[:-1], self.dims[1]), NAN)
        self.check(buffer, *function(*tensors, **given, out=out, return_softmax_lse=True))
