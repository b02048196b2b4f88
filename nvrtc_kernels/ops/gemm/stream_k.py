"""How persistent CTAs share their last tiles: the host's side of templates/gemm/stream_k.cu.j2."""

from typing import NamedTuple

from ...jit.structs import Field, Struct

STREAM_K = Struct(
    "StreamK",
    Field("void*", "workspace", "a tile of accumulators for each CTA, and then a flag for each of their warps"),
    Field("i64", "ticket"),
    Field("u32", "tiles", "that are shared"),
    Field("u32", "steps", "of those, for each worker"),
    Field("u32", "longer", "the workers that take one more"),
)


class StreamK(NamedTuple):
    tiles: int = 0
    steps: int = 0
    longer: int = 0
    workspace_bytes: int = 0


def share(tiles: int, steps: int, workers: int, worker_bytes: int) -> StreamK:
    """The uneven wave is shared along with the last whole one, so that few workers meet in any tile."""
    if tiles % workers == 0:
        return StreamK()
    shared = min(tiles, workers + tiles % workers)
    return StreamK(shared, *divmod(shared * steps, workers), workers * worker_bytes)
