"""What SGLang's code for GPUs needs in order to run beside CPU torch."""

import sys
from types import ModuleType

import torch

# A router's product with fp32 output, which torch has only for CUDA.
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")


def _needs_a_gpu(*arguments, **options):
    raise NotImplementedError("this is one of SGLang's CUDA kernels")


def import_flash_attention_backend():
    """It imports one name from each of two CUDA libraries. No result comes from either."""
    sys.modules["sgl_kernel"], sys.modules["sgl_fa3"] = ModuleType("sgl_kernel"), ModuleType("sgl_fa3")
    sys.modules["sgl_kernel"].merge_state_v2 = _needs_a_gpu
    sys.modules["sgl_fa3"].get_scheduler_metadata = lambda *arguments, **options: None
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend

    del sys.modules["sgl_kernel"]
    return FlashAttentionBackend
