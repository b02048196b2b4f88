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


def offer_the_quantisations_of_a_gpu():
    """There AWQ and GPTQ become Marlin's configs, and gpt-oss's is known."""
    from sglang.srt.layers import quantization
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.layers.quantization.awq import AWQMarlinConfig

    marlin_utils._check_marlin_supported = lambda *_, **__: (True, None)
    AWQMarlinConfig.is_awq_marlin_compatible = classmethod(lambda _, config: config.get("quant_method") == "awq")
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config


def replace_triton_kernels():
    from sglang.srt.models import qwen2_moe

    qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, gate, shared, y: y.add_((x @ gate).sigmoid()[:, None] * shared)
