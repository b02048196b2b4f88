"""Whether a call may skip torch's dispatcher."""

import torch


def is_eager(*tensors: torch.Tensor) -> bool:
    """False under torch.compile, under other tracers and for tensor subclasses, which must all see the op."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator would double this function's cost)
        if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
            return False
    return True
