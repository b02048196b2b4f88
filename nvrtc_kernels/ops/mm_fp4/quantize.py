"""nk.fp4_quantize: the argument checks, the eager path, and the torch op that tracing sees."""

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...quant.formats import swizzled_shape
from ...quant.packed import DTYPE_NAMES
from ...variables import flag
from ..arguments import require_tensor
from ..tracing import define_op, is_eager
from .reference import quantize_reference
from .runner import quantizer_for

EXACT_MODE = "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH"
_BACKENDS = ("auto", "cuda", "cute-dsl")  # FlashInfer's. All of them get our kernel.


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: object = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """NVFP4 codes [..., K / 2] and block scales of a bf16 or fp16 input, both uint8, with FlashInfer's arguments.

    `global_scale` is 2688 / amax, the reciprocal of a checkpoint's input_scale. A row never depends on its batch.
    FlashInfer's variable for its exact mode, FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH, selects that order of operations.
    """
    _check_options(sf_vec_size, sf_use_ue8m0, is_sf_8x4_layout, backend, nvfp4_4over6)
    require_tensor("input", input)
    if input.dtype == torch.float8_e4m3fn:
        raise UnsupportedError("input has dtype torch.float8_e4m3fn; the kernel quantises only bf16 and fp16")
    if input.dtype not in DTYPE_NAMES:
        raise TypeError(f"input must have dtype torch.bfloat16 or torch.float16, not {input.dtype}")
    # As in FlashInfer, blocks run down the columns of a column-major input, and both results come back transposed.
    column_major = input.dim() > 1 and input.stride(-2) == 1 and input.shape[-2] > 1 and input.stride(-1) > 1
    x = input.mT if column_major else input
    if not x.dim() or not x.shape[-1] or x.shape[-1] % 16:
        axis = "it is column-major, so the dimension before its last" if column_major else "its last dimension"
        raise ValueError(f"input has shape {list(input.shape)}, but {axis} must be a positive multiple of 16")
    if global_scale is not None:
        require_tensor("global_scale", global_scale)
        if global_scale.numel() != 1:
            raise ValueError(f"global_scale must have one element, but its shape is {list(global_scale.shape)}")
        global_scale = global_scale.to(x.device, torch.float32)
    options = bool(is_global_scale_inversed), bool(is_sf_swizzled_layout)
    if is_eager(x):
        codes, scales = _run(x, global_scale, *options)
    else:
        scale = None if global_scale is None else global_scale.detach()
        codes, scales = torch.ops.nvrtc_kernels.fp4_quantize(x.detach(), scale, *options)
    return (codes.mT, scales.mT) if column_major else (codes, scales)


def _check_options(sf_vec_size: int, ue8m0: bool, use_8x4: bool, backend: str, four_over_six: object) -> None:
    if sf_vec_size != 16:
        raise UnsupportedError(f"sf_vec_size={sf_vec_size!r}: the kernel has only NVFP4's blocks of 16")
    if ue8m0:
        raise UnsupportedError("sf_use_ue8m0=True: the kernel has only NVFP4's E4M3 scales")
    if use_8x4:
        raise UnsupportedError("is_sf_8x4_layout=True: the kernel writes only the 128 x 4 and row-major layouts")
    if four_over_six is not None:
        raise UnsupportedError("nvfp4_4over6: the kernel does not search among scales")
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")


def _run(x: Tensor, scale: Tensor | None, inverse: bool, swizzled: bool) -> tuple[Tensor, Tensor]:
    arguments = x, scale, inverse, swizzled, flag(EXACT_MODE, False)
    if x.is_cuda:
        return quantizer_for(x.shape[-1], x.dtype, x.get_device()).run(*arguments)
    return _shape_only(x, scale, inverse, swizzled) if x.is_meta else quantize_reference(*arguments)


def _shape_only(x: Tensor, scale: Tensor | None, inverse: bool, swizzled: bool) -> tuple[Tensor, Tensor]:
    k = x.shape[-1]
    scales = x.numel() // k, k // 16
    codes = x.new_empty((*x.shape[:-1], k // 2), dtype=torch.uint8)
    return codes, codes.new_empty(swizzled_shape(*scales) if swizzled else scales)


_SIGNATURE = "(Tensor x, Tensor? scale, bool inverse, bool swizzled) -> (Tensor, Tensor)"
define_op("fp4_quantize", _SIGNATURE, _run, _shape_only)
