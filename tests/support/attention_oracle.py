"""Random attention calls, and their results from first principles. It shares no code with the library."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch

import nvrtc_kernels as nk

FP8 = torch.float8_e4m3fn
NAN = float("nan")


def product(a, b):
    """16-bit products sum in fp32, as on a GPU. A CPU's own are very slow."""
    return a @ b if a.dtype == torch.float64 else (a.float() @ b.float()).to(a.dtype)


@dataclass
class Case:
    """Everything that the call must not read is NaN, and so is its output before the call."""

    q_lengths: list
    k_lengths: list
    heads: tuple = (4, 2)
    dims: tuple = (64, 64)
    layout: object = "packed"  # or "dense", "cache", or a page size
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"
    options: dict = field(default_factory=dict)
    sinks: torch.dtype = None
    fp8: bool = False
    absorbed: bool = False
    spread: float = 1.0  # of the queries, and so of the scores
    fp8_q: bool = False

    def __post_init__(self):
        (heads, kv_heads), (d, dv) = self.heads, self.dims
        cache_dtype, batch = FP8 if self.fp8 else self.dtype, len(self.q_lengths)
        self.q = [(self.spread * self.random(n, heads, d + dv * self.absorbed)).to(self.dtype) for n in self.q_lengths]
        self.q = [q.to(FP8).to(self.dtype) for q in self.q] if self.fp8_q else self.q
        self.kv = [self.random(n, kv_heads, d + dv).to(cache_dtype) for n in self.k_lengths]
        self.extra = {}
        if self.sinks:
            self.extra["sinks"] = (2 * self.random(heads)).to(self.sinks)
        if self.fp8:
            self.extra |= {f"{x}_descale": 0.6 + self.random(batch, kv_heads).sigmoid() for x in "qkv"}

    def random(self, *shape):
        return torch.randn(*shape, device=self.device)

    def junk(self, *shape, dtype):
        return torch.full(shape, NAN, device=self.device).to(dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def stored_rows(self):
        return self.kv

    def arguments(self):
        """The function and its arguments. q and qv are slices of one buffer, and so are k and v."""
        d, batch, rows = self.dims[0], len(self.kv), self.stored_rows()
        kv_shape = rows[0].shape[1:]
        starts = self.ints([0, *accumulate(self.q_lengths)])
        q, given = torch.cat(self.q), {"cu_seqlens_q": starts, "max_seqlen_q": max(self.q_lengths)}
        if self.layout == "dense":
            function, q, kv, given = nk.flash_attn_func, torch.stack(self.q), torch.stack(rows), {}
        elif self.layout == "packed":
            function, kv = (
                nk.flash_attn_varlen_func,
                self.junk(sum(self.k_lengths) + 3, *kv_shape, dtype=rows[0].dtype),
            )
            kv[:-3] = torch.cat(rows)
            given["cu_seqlens_k"] = self.ints([0, *accumulate(self.k_lengths)])
        else:
            function, given["cache_seqlens"] = nk.flash_attn_with_kvcache, self.ints(self.k_lengths)
            size = max(self.k_lengths) + 5 if self.layout == "cache" else self.layout
            width = 1 if self.layout == "cache" else max(self.k_lengths) // size + 2
            kv = self.junk(batch, width * size, *kv_shape, dtype=rows[0].dtype)
            for b, keys in enumerate(rows):
                kv[b, : len(keys)] = keys
            if self.layout != "cache":
                order = torch.randperm(batch * width, device=self.device)
                kv = kv.view(torch.uint8).view(batch * width, size, kv_shape[0], -1)[order].view(kv.dtype)
                table = order.argsort().view(batch, width).int()
                unused = torch.arange(width, device=self.device) * size >= given["cache_seqlens"][:, None]
                given["page_table"] = table.masked_fill(unused, 2**30)
        q = q.to(FP8) if self.fp8_q else q
        if self.absorbed:
            given["qv"] = q[..., d:]
        return function, (q[..., :d], kv[..., :d], kv[..., d:]), given | self.extra | self.options

    def run(self, **more):
        """out as [tokens, heads, Dv] and the LSE as [heads, tokens]."""
        function, tensors, given = self.arguments()
        canvas = self.junk(*tensors[0].shape[:-1], self.dims[1] + 8, dtype=self.dtype)
        out, lse = function(*tensors, **given | more, out=canvas[..., :-8], return_softmax_lse=True)
        assert out.data_ptr() == canvas.data_ptr() and canvas[..., -8:].isnan().all()
        return (out.flatten(0, 1), lse.transpose(0, 1).flatten(1)) if self.layout == "dense" else (out, lse)

    def hidden(self, b):
        queries, keys = self.q_lengths[b], self.k_lengths[b]
        key = torch.arange(keys, device=self.device)
        own = torch.arange(keys - queries, keys, device=self.device)[:, None]
        hidden = torch.zeros(queries, keys, dtype=torch.bool, device=self.device)
        left, right = self.options.get("window_size", (None, None))
        if self.options.get("causal"):
            hidden |= key > own
        if left is not None and left >= 0:
            hidden |= key < own - left
        if right is not None and right >= 0:
            hidden |= key > own + right
        if chunk := self.options.get("attention_chunk"):
            hidden |= (key < own - own % chunk) | (key >= own - own % chunk + chunk)
        return hidden

    def masked(self, scores, b):
        return scores.masked_fill(self.hidden(b), -torch.inf)

    def sequence(self, b, dtype):
        """Output, LSE, and the root of the sum of the output's squared terms, all computed in `dtype`."""
        (heads, kv_heads), q = self.heads, self.q[b].to(dtype).transpose(0, 1)
        kv = self.kv[b].to(dtype).transpose(0, 1)
        kv = kv.repeat_interleave(heads // kv_heads, 0) if kv_heads > 1 else kv[0]
        scale, v = self.options.get("softmax_scale", q.shape[-1] ** -0.5), kv[..., self.dims[0] :]
        if self.fp8:
            dq, dk, dv = (
                self.extra[f"{x}_descale"][b].repeat_interleave(heads // kv_heads).view(-1, 1, 1) for x in "qkv"
            )
            scale, v = scale * dq.double() * dk, (v * dv.double()).to(dtype)
        scores = product((q * scale).to(dtype), kv[..., : q.shape[-1]].mT)
        if cap := self.options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        sinks = self.extra.get("sinks", torch.full((heads,), -torch.inf, device=self.device))
        sinks = sinks.to(dtype).view(-1, 1, 1).expand(-1, q.shape[1], 1)
        scores = torch.cat([self.masked(scores, b), sinks], -1)
        probs = scores.softmax(-1).nan_to_num(0)[..., :-1]
        return (
            product(probs, v).transpose(0, 1),
            scores.logsumexp(-1),
            product(probs**2, v**2).sqrt().transpose(0, 1),
        )

    def expected(self, dtype=torch.float64):
        outs, lses, sizes = zip(*(self.sequence(b, dtype) for b in range(len(self.q))), strict=True)
        return torch.cat(outs), torch.cat(lses, 1), torch.cat(sizes)

    def check(self, out, lse=None, expected=None):
        exact, exact_lse, size = expected or self.expected()
        capped = bool(self.options.get("softcap"))
        # FlashAttention's own rule: at most twice the error of plain attention in 16 bits.
        rounded, plain = exact.to(self.dtype), self.expected(self.dtype)[0]
        slack = 2 * (rounded + 0.3 - 0.3 - rounded).abs().max()
        assert (out - rounded).abs().max() <= (2 + capped) * (plain - rounded).abs().max() + slack, "upstream rule"
        # That one is blind to small outputs. Each probability and the output are rounded once; tanh has 11 good bits.
        roundoff = torch.finfo(self.dtype).eps / 2
        score_error = capped * 2**-11 * min(self.options.get("softcap") or 0, 4 * self.spread)
        score_error += self.fp8_q * 2**-8 * self.spread  # an FP8 MMA's sums have about 14 bits
        bound = roundoff * exact.abs() + 3 * (roundoff + score_error) * size + 3e-6 * self.spread
        assert ((out - exact).abs() <= bound).all(), f"largest error: {((out - exact).abs() / bound).max()} bounds"
        if lse is not None:
            torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=2e-4 + score_error)

    def verify(self, **more):
        self.check(*self.run(**more))


@dataclass
class SparseCase(Case):
    """Some indices repeat, and some name no key. A key that no query chooses is NaN."""

    dims: tuple = (64, 512)
    absorbed: bool = True
    top_k: int = 40
    counted: bool = False  # whether only the first few of each token's indices are valid
    scaled: bool = False  # DeepSeek V3.2's rows of 656 bytes

    def __post_init__(self):
        super().__post_init__()
        self.choose()
        if self.scaled:
            self.codes = [kv[..., self.dims[0] :].to(FP8) for kv in self.kv]
            self.scales = [0.1 + 2 * self.random(*kv.shape[:2], 4).sigmoid() for kv in self.kv]
            for kv, codes, scales in zip(self.kv, self.codes, self.scales, strict=True):
                kv[..., self.dims[0] :] = codes.float() * scales.repeat_interleave(128, -1)

    def choose(self):
        self.chosen, self.counts = [], []
        for queries, keys in zip(self.q_lengths, self.k_lengths, strict=True):
            chosen = torch.randint(-2, keys + 2, (queries, self.top_k), device=self.device)
            chosen[chosen == -2], chosen[chosen == keys + 1] = -(2**31), 2**31 - 1
            chosen[1::7] = -1
            self.chosen.append(chosen.int())
            self.counts.append(torch.randint(-1, self.top_k + 3, (queries,), device=self.device).int())

    def times_chosen(self, b):
        keys, chosen = self.k_lengths[b], self.chosen[b].long()
        valid = (chosen >= 0) & (chosen < keys)
        if self.counted:
            valid &= torch.arange(self.top_k, device=self.device) < self.counts[b][:, None]
        times = torch.zeros(len(chosen), keys + 1, dtype=torch.float64, device=self.device)
        return times.scatter_add(1, chosen.where(valid, keys), valid.double())[:, :keys] * ~self.hidden(b)

    def masked(self, scores, b):
        return scores + self.times_chosen(b).log().to(scores.dtype)

    def stored_rows(self):
        rows = []
        for b, kv in enumerate(self.kv):
            parts = (self.codes[b], self.scales[b], kv[..., : self.dims[0]]) if self.scaled else (kv,)
            own = torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
            own[self.times_chosen(b).sum(0) == 0] = 0xFF
            rows.append(own.view(kv.dtype))
        return rows

    def arguments(self):
        function, (q, k, v), given = super().arguments()
        join = torch.stack if self.layout == "dense" else torch.cat
        given["gather_kv_indices"] = join(self.chosen)
        given["gather_kv_valid_length"] = join(self.counts) if self.counted else None
        if self.scaled:
            rows = torch.cat([k, v], -1)
            k, v = rows[..., 264:], rows[..., :256].view(FP8)
            given["v_descale"] = rows[..., 256:264].view(torch.float32)
        return function, (q, k, v), given
