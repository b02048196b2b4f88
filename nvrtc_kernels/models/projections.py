"""Linear layers as a checkpoint names them, and how tensor parallelism cuts them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """A run of a weight's rows or columns. Tensor parallelism cuts it between units, such as heads."""

    units: int
    unit_size: int = 1
    replicable: bool = False  # with fewer units than ranks, ranks share one, as for KV heads
    padded: bool = False  # every rank gets as many units, and the last ones' are partly zeros

    def shard(self, tp: int) -> int:
        if self.padded:
            return -(-self.units // tp) * self.unit_size
        if self.replicable and tp % self.units == 0:
            return self.unit_size
        if self.units % tp:
            raise ValueError(
                f"its {self.units} {'heads' if self.unit_size > 1 else 'features'} do not divide among {tp} ranks"
            )
        return self.units // tp * self.unit_size


@dataclass(frozen=True)
class Projection:
    """A dimension given as spans is the one that is cut. With none, every rank holds the whole layer."""

    name: str
    n: int | tuple[Span, ...]
    k: int | tuple[Span, ...]
    by_default: bool = True  # False for what quantisers leave alone unless told, such as routers

    def shape(self, tp: int) -> tuple[int, int]:
        n, k = (size if isinstance(size, int) else sum(span.shard(tp) for span in size) for size in (self.n, self.k))
        return n, k


@dataclass(frozen=True)
class Group:
    """Projections of one module. Engines run those of one input as a single layer, named `fused`."""

    module: str
    parts: tuple[Projection, ...]
    fused: str = ""
    experts: int = 0  # if any, each expert has the parts, under its number

    def path(self, leaf: str) -> str:
        return f"{self.module}.{leaf}" if self.module else leaf


def column(name: str, k: int, *rows: Span) -> Projection:
    return Projection(name, rows, k)


def row(name: str, n: int, columns: Span) -> Projection:
    return Projection(name, n, (columns,))
