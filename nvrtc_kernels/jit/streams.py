"""torch's current stream, as the raw handle that a launch takes."""

from collections.abc import Callable

import torch


def _public(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The private call costs a fraction of the public one, which builds a Stream object.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public)
