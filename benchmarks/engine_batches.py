"""Attention for the batches that engines send, beside vLLM's FlashAttention-3 and FlashMLA if vLLM is installed.

Pages hold 64 keys unless a case says otherwise. They lie in no order, and the page table is as wide as 128k tokens.
Calls rotate over several caches.
"""

import argparse
import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import nvrtc_kernels as nk
from nvrtc_kernels.tools.bench.floor import floor_us
from nvrtc_kernels.tools.bench.timing import copies_for, graph_us, queued_us

FP8, PAGE, MOST_KEYS, LATENT, TOP_K = torch.float8_e4m3fn, 64, 131072, 576, 2048
Calls = list[Callable[[], Any]]
normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
integers = partial(torch.tensor, dtype=torch.int32, device="cuda")


@dataclass(frozen=True)
class Batch:
    sequences: tuple[tuple[int, int], ...]  # the queries and the keys of each
    heads: tuple[int, int, int] = (32, 8, 128)
    fp8: bool = False
    window: int = -1
    page: int = PAGE

    @property
    def pages(self) -> list[int]:
        return [-(-keys // self.page) for _, keys in self.sequences]

    @property
    def cache_bytes(self) -> int:
        return sum(self.pages) * self.page * math.prod(self.heads[1:]) * (2 if self.fp8 else 4)

    @cached_property
    def caches(self) -> list[Tensor]:
        shape = 2, sum(self.pages), self.page, *self.heads[1:]
        return [self.stored(normal(shape)) for _ in range(min(copies_for(self.cache_bytes), 24))]

    def stored(self, tensor: Tensor) -> Tensor:
        return tensor.to(FP8) if self.fp8 else tensor

    def arguments(self, pool: int) -> dict[str, Any]:
        """As vLLM names them, for a cache of this many pages."""
        torch.manual_seed(0)
        queries, keys = zip(*self.sequences, strict=True)
        places = integers([0, *accumulate(self.pages)][:-1])[:, None]
        places = places + torch.arange(MOST_KEYS // self.page, device="cuda")
        ones = torch.ones(len(keys), self.heads[1], device="cuda")
        return {f"{name}_descale": ones for name in "qkv" if self.fp8} | {
            "q": self.stored(normal(sum(queries), self.heads[0], self.heads[2])),
            "block_table": torch.randperm(pool, device="cuda").int()[places % pool],
            "cu_seqlens_q": integers([0, *accumulate(queries)]),
            "seqused_k": integers(keys),
            "max_seqlen_q": max(queries),
            "max_seqlen_k": max(keys),
            "window_size": [self.window, 0],
        }

    def calls(self, attend: Callable[..., Any], caches: list[Tensor] | None = None, **changes: Any) -> Calls:
        caches = caches or self.caches
        given = self.arguments(caches[0].shape[1]) | {"causal": True, "num_splits": 0} | changes
        return [partial(attend, k=k, v=v, **given) for k, v in caches]

    def apart(self) -> list["Batch"]:
        """Its decodes with their drafts, and its prefills."""
        parts = ([each for each in self.sequences if (each[0] <= 8) == is_decode] for is_decode in (True, False))
        return [replace(self, sequences=tuple(part)) for part in parts if part]


def ours(block_table: Tensor, **given: Any) -> Any:
    return nk.flash_attn_varlen_func(page_table=block_table, **given)


_DECODES = ((1, 1024),) * 63 + ((1, 65536),)
_CHUNKS = (700, 700), (1500, 6000), (90, 20000)
BATCHES = {
    "decode, 1 x 1k": Batch(((1, 1024),)),
    "decode, 16 x 1k": Batch(((1, 1024),) * 16),
    "prefill of 1k": Batch(((1024, 1024),)),
    "decode at 128k, and a prefill of 2k": Batch(((1, 131072), (2048, 2048))),
    "63 decodes at 1k, one at 64k, and a prefill of 16": Batch((*_DECODES, (16, 16))),
    "those 64 with five drafts each, 64/8 heads": Batch(tuple((5, keys) for _, keys in _DECODES), (64, 8, 128)),
    "512 decodes at 256, and a prefill of 64": Batch(((1, 256),) * 512 + ((64, 64),)),
    "FP8 prefill of 2k, 24/4 heads of 256": Batch(((2048, 2048),), (24, 4, 256), fp8=True),
    "FP8 prefill of 8k": Batch(((8192, 8192),), fp8=True),
    "three prefills over longer contexts": Batch(_CHUNKS),
    "… in pages of 16": Batch(_CHUNKS, page=16),
    "… in pages of 1": Batch(_CHUNKS, page=1),
    "… in FP8 pages of 1": Batch(_CHUNKS, fp8=True, page=1),
}
# Batch, keys, heads and queries.
LATENT_DECODES = [(1, 32768, 16, 1), (64, 4096, 16, 1), (64, 4096, 16, 2), (1, 32768, 128, 1), (32, 4096, 64, 1)]
LATENT_DECODES += [(32, 4096, 128, 1), (128, 4096, 128, 2), (45, 2880, 64, 3)]


def time_calls(calls: Calls) -> float:
    is_long = queued_us(calls[:1], 1) > 400
    return graph_us(calls[:4] if is_long else calls, at_least=4 if is_long else 24, replays=5 if is_long else 9)


def compare(contenders: dict[str, Calls]) -> dict[str, float]:
    """Each one's time, once it has given about the first one's result."""
    first, *others = (calls[0]().float().flatten() for calls in contenders.values())
    if not all((other - first).norm() < 0.08 * first.norm() for other in others):  # FA3 rounds probabilities to FP8
        raise ValueError(f"{', '.join(contenders)} disagree")
    return {name: time_calls(calls) for name, calls in contenders.items()}


def batches() -> Iterator[dict[str, Any]]:
    for name, case in BATCHES.items():
        batch = replace(case)  # its caches go when it does
        table = batch.arguments(sum(batch.pages))["block_table"][:, : max(batch.pages)]
        contenders = {"ours": batch.calls(ours), "no hint": batch.calls(ours, max_seqlen_q=None)}
        contenders["exact table"] = batch.calls(ours, block_table=table)
        if find_spec("vllm"):
            fa3 = import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
            contenders["fa3"] = batch.calls(partial(fa3, fa_version=3))
        us = compare(contenders)
        if batch.fp8:
            us["16-bit q"] = time_calls(batch.calls(ours, q=normal(contenders["ours"][0].keywords["q"].shape)))  # type: ignore[attr-defined]
        if len(parts := batch.apart()) > 1:
            pairs = zip(*(part.calls(ours, batch.caches) for part in parts), strict=True)
            us["apart"] = 2 * time_calls([call for pair in pairs for call in pair])
        yield {"case": name, "us": us | {"floor": floor_us(batch.cache_bytes)}}


def random_mix(seed: int) -> Batch:
    draw = random.Random(seed)

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    count, drafts = log_uniform(2, 512), draw.randint(1, 8)
    queries = [log_uniform(9, 8192) for _ in range(min(draw.randint(1, 4), count - 1))]
    queries += [drafts] * (count - len(queries))
    draw.shuffle(queries)
    sequences = tuple((each, max(each, log_uniform(1, 131072))) for each in queries)
    return Batch(sequences, draw.choice([(32, 8, 128), (64, 8, 128)]), window=draw.choice([-1, -1, 1023, 4095]))


def mixes(count: int = 100) -> Iterator[dict[str, Any]]:
    """A mixed batch's time over that of its decodes and its prefills, as two calls. All draw on one pool of 4 GB."""
    pool = [normal(2, 16384, PAGE, 8, 128)]
    for seed in range(count):
        batch = random_mix(seed)
        apart = [part.calls(ours, pool)[0] for part in batch.apart()]
        repeats = 2 if queued_us(apart, 1) > 200 else 8
        together = queued_us(batch.calls(ours, pool) * repeats, 3)
        yield {"seed": seed, "us": together, "ratio": together / (2 * queued_us(apart * repeats, 3))}


def appending() -> Iterator[dict[str, Any]]:
    """A decode over 1,024 keys, with and without appending the last one with rotary."""
    for count in (1, 16):
        batch = Batch(((1, 1024),) * count)
        given = batch.arguments(sum(batch.pages))
        plain = partial(nk.flash_attn_with_kvcache, given["q"][:, None], page_table=given["block_table"], causal=True)
        new = dict(zip("kv", normal(2, count, 1, 8, 128), strict=True)) | {"cache_seqlens": given["seqused_k"] - 1}
        new |= dict(zip(("rotary_cos", "rotary_sin"), normal(2, 2048, 64), strict=True))
        forms = {"plain": {"cache_seqlens": given["seqused_k"]}, "appending": new}
        calls = {name: [partial(plain, *cache, **more) for cache in batch.caches] for name, more in forms.items()}
        yield {"case": f"{count} x 1k", "us": {name: time_calls(each) for name, each in calls.items()}}


def flash_mla() -> Any:
    return import_module("vllm.third_party.flashmla.flash_mla_interface") if find_spec("vllm") else None


def absorbed(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
    return nk.flash_attn_with_kvcache(q[..., 512:], k, v, qv=q[..., :512], **given)


def latent_decode(batch: int, keys: int, heads: int, queries: int, peer: Any) -> dict[str, Calls]:
    q, pages, lengths = normal(batch, queries, heads, LATENT), batch * keys // PAGE, integers([keys] * batch)
    caches = [normal(pages, PAGE, 1, LATENT) for _ in range(copies_for(pages * PAGE * LATENT * 2))]
    table = torch.randperm(pages, device="cuda").int().view(batch, -1)
    given = {"page_table": table, "cache_seqlens": lengths, "causal": True}
    contenders: dict[str, Calls] = {"ours": [partial(absorbed, q, c[..., 512:], c[..., :512], **given) for c in caches]}
    if peer:
        schedule = peer.get_mla_metadata()[0]  # its first call makes the schedule, which is not timed

        def theirs(cache: Tensor) -> Any:
            return peer.flash_mla_with_kvcache(q, cache, table, lengths, 512, schedule, causal=True)[0]

        contenders["flashmla"] = [partial(theirs, cache) for cache in caches]
    return contenders


def sparse_decode(peer: Any, batch: int = 64, queries: int = 2, heads: int = 128) -> dict[str, Calls]:
    """Over rows of 656 bytes. The scales are powers of 2, since FlashMLA rounds them."""
    keys, q = batch * 8192, normal(batch, queries, heads, LATENT)
    parts = normal(keys, 512).to(FP8), 2.0 ** torch.randint(-1, 2, (keys, 4), device="cuda"), normal(keys, 64)
    cache = torch.cat([part.view(torch.uint8) for part in parts], 1).view(1, keys, 1, 656)
    chosen = torch.rand(batch, queries, 8192, device="cuda").topk(TOP_K)[1].int()
    chosen += 8192 * integers(range(batch))[:, None, None]
    k, v, scales = cache[..., 528:].view(q.dtype), cache[..., :512].view(FP8), cache[..., 512:528].view(torch.float32)
    given = {"v_descale": scales, "gather_kv_indices": chosen.view(1, -1, TOP_K)}
    contenders: dict[str, Calls] = {"ours": [partial(absorbed, q.flatten(0, 1)[None], k, v, **given)]}
    if peer:
        arguments = q, cache.view(-1, PAGE, 1, 656), None, None, 512, peer.get_mla_metadata()[0]
        contenders["flashmla"] = [
            lambda: peer.flash_mla_with_kvcache(*arguments, is_fp8_kvcache=True, indices=chosen)[0]
        ]
    return contenders


def sparse_prefill(peer: Any, tokens: int = 4096, heads: int = 128) -> dict[str, Calls]:
    q, cache = normal(1, tokens, heads, LATENT), normal(1, 8192, 1, LATENT)
    chosen = torch.rand(1, tokens, 8192, device="cuda").topk(TOP_K)[1].int()
    contenders: dict[str, Calls] = {
        "ours": [partial(absorbed, q, cache[..., 512:], cache[..., :512], gather_kv_indices=chosen)]
    }
    if peer:
        contenders["flashmla"] = [
            lambda: peer.flash_mla_sparse_fwd(q[0], cache[0], chosen[0, :, None], LATENT**-0.5)[0]
        ]
    return contenders


SPARSE = {
    "sparse FP8 decode, 64 x 2 tokens, 128 heads": sparse_decode,
    "sparse FP8 decode, 5 x 1 tokens, 64 heads": partial(sparse_decode, batch=5, queries=1, heads=64),
    "sparse prefill, 4,096 tokens, 128 heads": sparse_prefill,
    "sparse prefill, 1,000 tokens, 16 heads": partial(sparse_prefill, tokens=1000, heads=16),
}


def latent() -> Iterator[dict[str, Any]]:
    for sizes in LATENT_DECODES:
        yield {"case": " x ".join(map(str, sizes)), "us": compare(latent_decode(*sizes, flash_mla()))}


def sparse() -> Iterator[dict[str, Any]]:
    for name, contenders in SPARSE.items():
        yield {"case": name, "us": compare(contenders(flash_mla()))}  # type: ignore[operator]


PARTS: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
    part.__name__: part for part in (batches, mixes, appending, latent, sparse)
}


def measure(*names: str) -> dict[str, list[dict[str, Any]]]:
    return {name: list(PARTS[name]()) for name in names or PARTS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    print(json.dumps(measure(*parser.parse_args().parts)))
