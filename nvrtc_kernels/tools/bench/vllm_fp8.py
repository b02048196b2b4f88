"""The FP8 GEMMs that vLLM ships, each behind the quantiser that vLLM gives it."""

import importlib.util
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...jit.driver import current_target
from ...quant.formats import FP8_BLOCK
from ...quant.formats.codec import Checkpoint


def peers(stored: Checkpoint, copies: int) -> dict[str, list[Callable[[Tensor], Tensor]]]:
    """Empty unless vLLM is installed, and has a kernel for this weight on Hopper."""
    weight, scale, _ = stored.tensors()
    if not importlib.util.find_spec("vllm") or not current_target().has.wgmma:
        return {}
    if any(size % FP8_BLOCK for size in stored.shape):
        return {}
    if stored.format.name == "fp8":
        per_row = scale.reshape(1, -1).expand(1, len(weight)).contiguous()
        return {"cutlass": [partial(_cutlass, weight.clone(), per_row) for _ in range(copies)]}
    if stored.format.name == "fp8_block":
        return {"deepgemm": [partial(_deepgemm, weight.clone(), scale.clone()) for _ in range(copies)]}
    return {}


def _cutlass(weight: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    from vllm import _custom_ops as ops

    codes, token_scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    y: Tensor = ops.cutlass_scaled_mm(codes, weight.T, token_scales, scale, x.dtype)
    return y


def _deepgemm(weight: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
    from vllm.third_party import deep_gemm

    deep_gemm.set_pdl(True)
    inputs = per_token_group_quant_fp8(x, FP8_BLOCK, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=False)
    y = x.new_empty(len(x), len(weight))
    deep_gemm.fp8_gemm_nt(inputs, (weight, scale), y, disable_ue8m0_cast=True)
    return y
