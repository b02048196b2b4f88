"""What tuning tables add to a prewarm."""

from collections import Counter
from collections.abc import Sequence

from ..jit import tables
from ..jit.program import Program
from ..jit.request import Request
from ..jit.table import Table
from ..ops.registry import OPS


class Tunings:
    """The caches' tables, and those that were given in files or specs."""

    def __init__(self, given: Sequence[Table]) -> None:
        self._given = given
        self._cached, self._faults = tables.scan()
        self._new: list[Table] = []  # the given layers that were asked for
        self._used: set[tuple[str, str]] = set()  # each one's GPU and layer

    def programs(self, request: Request) -> list[Program]:
        """Those of every model of GPU with this target, since prewarm cannot tell which one will serve."""
        found = []
        for table in (*self._cached, *self._given, request.table):
            if table and table.target == request.target:
                tuned = OPS[request.op].look_up(request.problem, table)
                found += tuned.programs
                self._faults += tuned.faults
                if tuned.table:
                    self._used |= {(table.gpu, layer.key) for layer in tuned.table.layers}
                    self._new += [tuned.table] * (table not in self._cached)
        return found

    def notes(self) -> list[str]:
        counts = Counter(dict.fromkeys((table.gpu for table in self._given), 0))
        counts.update(gpu for gpu, _ in sorted(self._used))
        used = [f"the tuning table of {gpu} has {count or 'none'} of these layers" for gpu, count in counts.items()]
        return used + [f"{fault}. It is ignored." for fault in self._faults]

    def store(self) -> None:
        """Once the kernels are built. A layer whose kernels are not would stop a server that may not compile."""
        for table in tables.merged(self._new):
            tables.store(table)
