"""The physical limit of a memory-bound call: an ordinary launch of a kernel that only reads the same bytes."""

from functools import partial

import torch

from ...jit import driver
from ...jit.launch import Kernel
from ...jit.program import Program
from ...jit.streams import current_stream
from .timing import Call, copies_for, graph_us

_THREADS = 512


def floor_us(nbytes: int, between: Call | None = None) -> float:
    device, target = torch.cuda.current_device(), driver.current_target()
    params = {"threads": _THREADS}
    kernel = Kernel(
        Program("read_floor", "any", "bench/read_floor.cu.j2", params, target, ("P", "q", "P"), _THREADS), device
    )
    buffers = [torch.randint(0, 256, (nbytes,), dtype=torch.uint8, device=device) for _ in range(copies_for(nbytes))]
    sink = torch.zeros(1, dtype=torch.int32, device=device)

    def read(buffer: torch.Tensor, blocks: int) -> None:
        kernel.launch(blocks, current_stream(device), (buffer.data_ptr(), nbytes // 16, sink.data_ptr()))

    return min(
        graph_us([partial(read, buffer, per_sm * target.sms) for buffer in buffers], between=between)
        for per_sm in (2, 4)
    )
