"""The calls that are timed in each band, and what the rule gives them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...ops.attention import plan as attention
from ...ops.attention.space import AttentionSpace
from ...ops.gemm.plan import bucket_of
from ...ops.linear import space as linear
from ...ops.linear.plan import choose_tiling
from ...ops.moe import space as moe
from ...ops.moe.plan import choose_plan, tokens_per_pass, wants_fp8
from ...ops.tuning import Space

Contender = tuple[Any, ...]  # a choice for each of a band's calls
_MOST_OUTPUTS = 2**28  # of a linear call
_MOST_TOKENS = 8192  # of a call of experts
_MOST_CACHE_BYTES = 1 << 29


@dataclass(frozen=True)
class Rows:
    """A call of a linear layer or of experts."""

    size: int
    top_k: int = 0

    def __str__(self) -> str:
        return f"{self.size} {'token' if self.top_k else 'row'}{'s' * (self.size > 1)}"


@dataclass(frozen=True)
class Sequences:
    """A call of attention."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool = True

    @property
    def size(self) -> int:
        return sum(self.keys)

    def __str__(self) -> str:
        return f"{len(self.keys)} x {'up to ' * (len(self.keys) > 1)}{max(self.keys)} keys"


@dataclass(frozen=True)
class Band:
    """It is only tuned if its smallest and its largest calls can both be timed."""

    space: Space[Any, Any]
    name: str
    calls: tuple[Rows | Sequences, ...]
    rule: Contender

    def always(self, choice: object) -> Contender:
        return (choice,) * len(self.calls)


def bands_of(space: Space[Any, Any], top_k: int) -> list[Band]:
    if isinstance(space, linear.LinearSpace):
        return list(_linear(space))
    if isinstance(space, moe.MoeSpace):
        return list(_experts(space, min(top_k, space.problem.experts)))
    assert isinstance(space, AttentionSpace)
    return list(_attention(space))


def _samples(sizes: Iterable[int], most: int, band_of: Callable[[int], str]) -> dict[str, list[int]]:
    """Each whole band's first and last size, and the middle of a long one."""
    bands: dict[str, list[int]] = {}
    for size in sizes:
        bands.setdefault(band_of(size), []).append(size)
    bands.pop(band_of(most + 1), None)
    return {band: sorted({s[0], s[len(s) // 2 if len(s) > 64 else 0], s[-1]}) for band, s in bands.items()}


def _linear(space: linear.LinearSpace) -> Iterator[Band]:
    problem, names = space.problem, space.bands()
    most = max(32, min(linear.ROWS[-1], _MOST_OUTPUTS // problem.n))
    for name, sizes in _samples(range(1, most + 1), most, lambda rows: linear.band_of(problem, rows)).items():
        if name in names:
            rule = tuple(choose_tiling(problem, space.target, bucket_of(rows)) for rows in sizes)
            yield Band(space, name, tuple(map(Rows, sizes)), rule)


def _experts(space: moe.MoeSpace, top_k: int) -> Iterator[Band]:
    problem, names = space.problem, space.bands()
    most = next(n for n in range(_MOST_TOKENS, 0, -1) if tokens_per_pass(problem, n, top_k) == n)
    served = (n for n in range(1, most + 1) if wants_fp8(problem, n, top_k) == bool(problem.input_format))
    for name, sizes in _samples(served, most, lambda tokens: moe.band_of(problem, tokens, top_k)).items():
        if name in names:
            rule = tuple(choose_plan(problem, space.target, tokens, top_k) for tokens in sizes)
            yield Band(space, name, tuple(Rows(tokens, top_k) for tokens in sizes), rule)


def _attention(space: AttentionSpace) -> Iterator[Band]:
    problem, target = space.problem, space.target

    def uneven(batch: int, longest: int) -> tuple[int, ...]:
        batch = max(1, min(batch, _MOST_CACHE_BYTES // (longest * problem.kv_heads * problem.key_bytes)))
        return tuple(longest - 7 * longest * (batch - 1 - index) // (8 * batch) for index in range(batch))

    # One new token; then the fewest that no longer fit each decode kernel's tile, as in speculative decoding.
    counts = sorted({1, *(rows // problem.heads_per_kv + 1 for rows in attention.DECODE)})
    caches = uneven(1, 8192), uneven(16, 4096), uneven(64, 2048)
    calls = [Sequences((count,) * len(keys), keys) for count in counts for keys in caches]
    calls += [Sequences(keys, keys) for keys in (uneven(1, 2048), uneven(8, 1024), uneven(1, 8192))]
    calls += [Sequences(keys, keys, False) for keys in (uneven(8, 1024), uneven(1, 4096))]
    bands: dict[str, list[Sequences]] = {}
    for call in calls:
        sizes = len(call.keys), sum(call.queries), max(call.queries), max(call.keys)
        band = attention.band_of(problem, target, *sizes, True, call.causal, is_ragged=len(call.keys) > 1)
        bands.setdefault(band, []).append(call)
    for name, found in bands.items():
        yield Band(space, name, tuple(found), (attention.plan(problem, target).by_band[name],) * len(found))
