"""The attention calls that `bench` times. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    keys: tuple[int, ...]  # of each sequence
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    queries: int = 0  # of each sequence in decode; 0 is prefill, with one per key
    causal: bool = True
    absorbed: bool = False
    fp8: bool = False
    page_sizes: tuple[int, ...] = ()  # ours is timed with each of these too

    @property
    def name(self) -> str:
        low, high = min(self.keys), max(self.keys)
        kind = "decode" if self.queries else "causal" if self.causal else "full"
        words = [f"{kind} {len(self.keys)} x {low if low == high else f'{low} to {high}'}"]
        words += [f"heads {self.heads}/{self.kv_heads}", f"dims {self.head_dim}/{self.value_dim}"]
        words += ["absorbed"] * self.absorbed + ["FP8"] * self.fp8 + [f"{self.queries} queries"] * (self.queries > 1)
        return ", ".join(words)

    @property
    def flops(self) -> float:
        pairs = sum(keys * (self.queries or keys / (1 + self.causal)) for keys in self.keys)
        return 2 * pairs * self.heads * (self.head_dim + self.value_dim * (1 + self.absorbed))


_PAGES = (16, 1)
CASES = {
    "prefill": [
        Case((1024,), 32, 32, 192, 128, page_sizes=_PAGES),
        Case((2048,), 32, 32, 192, 128, page_sizes=_PAGES),
        Case((1024, 1170, 1317, 1463, 1609, 1755, 1902, 2048), 32, 32, 192, 128),
        Case((2048,), 32, 8, 128, 128, page_sizes=_PAGES),
    ],
    "long-prefill": [
        Case((8192,), 32, 32, 192, 128, page_sizes=_PAGES),
        Case((8192,), 32, 8, 128, 128, page_sizes=_PAGES),
        Case((8192,) * 2, 16, 16, 128, 128, causal=False, page_sizes=_PAGES),
        Case((8192,), 24, 4, 256, 256, page_sizes=_PAGES),
        Case((8192,), 64, 8, 64, 64, page_sizes=_PAGES),
    ],
    "decode": [
        Case((131072,), 32, 8, 128, 128, queries=1, page_sizes=_PAGES),
        Case((8192,) * 16, 32, 8, 128, 128, queries=1, page_sizes=_PAGES),
        Case((1024,) * 128, 32, 8, 128, 128, queries=1, page_sizes=_PAGES),
        Case((8192,) * 32, 32, 8, 128, 128, queries=1, fp8=True, page_sizes=_PAGES),
        Case((4096,) * 64, 16, 1, 64, 512, queries=1, absorbed=True, page_sizes=_PAGES),
    ],
    "wide": [  # Gemma 4's global layers
        Case((2048,), 32, 4, 512, 512, page_sizes=(16,)),
        Case((8192,), 32, 4, 512, 512),
        Case((32768,), 32, 4, 512, 512, queries=1, page_sizes=(16,)),
        Case((4096,) * 32, 32, 4, 512, 512, queries=1, page_sizes=(16,)),
    ],
    "corners": [
        Case((256,) * 16, 32, 8, 128, 128),
        Case((4096,) * 32, 128, 1, 64, 512, queries=1, absorbed=True),
    ],
}
