"""nk.mm_fp4: the argument checks, the eager path, and the torch ops that tracing sees."""

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...quant.formats import ATOM_ROWS, FORMATS, check_shape, swizzled_shape
from ...quant.packed import DTYPE_NAMES
from ..arguments import check_tensor, require_distinct_elements, require_tensor
from ..autograd import mark_written
from ..tracing import call_op, define_op_with_out, is_eager
from .reference import mm_reference
from .rule import TOKENS
from .runner import runner_for

_CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
_SCALE_DTYPES = (torch.uint8, torch.float8_e4m3fn)
# FlashInfer's backends that read the same layouts. All of them get our kernels.
_BACKENDS = ("auto", "cudnn", "cutlass", "cute-dsl", "cutedsl_low_latency", "b12x", "cake")


def preload(n: int, k: int, dtype: torch.dtype, device: torch.device) -> None:
    """Loads every kernel that nk.mm_fp4 needs for up to 16 rows."""
    if device.type == "cuda":
        runner = runner_for(n, k, dtype, False, torch.cuda.current_device() if device.index is None else device.index)
        for rows in TOKENS[:2]:
            runner.resolve(rows)


def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    batch_invariant: bool = False,
    skip_check: bool = False,
) -> Tensor:
    """alpha * a @ b for NVFP4 operands, with FlashInfer's arguments. Accumulators are fp32, and are rounded once.

    a is packed [M, K / 2], and b is the transposed view of a packed [N, K / 2] weight. Both scale tensors have the
    128 x 4 layout. alpha is float32, with one element or one per row of a. `skip_check` has no effect.

    A row's bits are the same in every call of up to 32 rows, and with `batch_invariant` in every call.
    """
    _check_options(out_dtype, block_size, use_8x4_sf_layout, backend, use_nvfp4)
    _check(a, b, a_descale, b_descale, alpha)
    if out is not None:
        check_tensor("out", out, (a.shape[0], b.shape[1]), (out_dtype,), a.device)
        require_distinct_elements("out", out)
    if is_eager(a, b):
        return _run(a, b, a_descale, b_descale, alpha, out_dtype, bool(batch_invariant), out)
    operands = a.view(torch.uint8), b.view(torch.uint8), _flat(a_descale), _flat(b_descale)
    arguments = (*operands, None if alpha is None else alpha.detach(), out_dtype, bool(batch_invariant))
    return call_op("mm_fp4", *arguments, out=out)


def _check_options(out_dtype: torch.dtype, block_size: int, use_8x4: bool, backend: str, use_nvfp4: bool) -> None:
    if out_dtype not in DTYPE_NAMES:
        raise TypeError(f"out_dtype must be torch.bfloat16 or torch.float16, not {out_dtype!r}")
    if not use_nvfp4:
        raise UnsupportedError("use_nvfp4=False asks for MXFP4 activations, which no kernel has")
    if block_size != 16:
        raise UnsupportedError(f"block_size={block_size!r}: the kernels have only NVFP4's blocks of 16")
    if use_8x4:
        raise UnsupportedError("use_8x4_sf_layout=True: the kernels read only the 128 x 4 layout")
    if backend == "trtllm":
        raise UnsupportedError("backend='trtllm' means shuffled weights, which no kernel reads")
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")


def _check(a: Tensor, b: Tensor, a_descale: Tensor, b_descale: Tensor, alpha: Tensor | None) -> None:
    require_tensor("a", a)
    device = a.device
    _check_kind("a", a, _CODE_DTYPES, device)
    _check_kind("b", b, _CODE_DTYPES, device)
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(
            f"a must be [M, K/2] and b [K/2, N], a weight's .T, but they are {list(a.shape)} and {list(b.shape)}"
        )
    (m, half_k), n = a.shape, b.shape[1]
    if not n or not half_k or half_k % 8:
        check_shape(int(n), 2 * int(half_k), FORMATS["nvfp4"])
    _check_scales("a_descale", a_descale, m, half_k // 8, device)
    _check_scales("b_descale", b_descale, n, half_k // 8, device)
    if alpha is not None:
        _check_kind("alpha", alpha, (torch.float32,), device)
        if alpha.numel() != 1 and alpha.numel() != m:
            raise ValueError(f"alpha must have one element or one for each of a's {m} rows, not {alpha.numel()}")


def _check_kind(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes or tensor.device != device:
        check_tensor(name, tensor, getattr(tensor, "shape", ()), dtypes, device)


def _check_scales(name: str, scales: Tensor, rows: int, columns: int, device: torch.device) -> None:
    """Further atoms of rows may follow, so that the first rows of a quantised batch can be used alone."""
    _check_kind(name, scales, _SCALE_DTYPES, device)
    height, width = swizzled_shape(rows, columns)
    if scales.numel() < height * width or scales.numel() % (ATOM_ROWS * width):
        raise ValueError(
            f"{name} must hold {height} x {width} scales in the 128 x 4 layout, padding included, "
            f"but its shape is {list(scales.shape)}"
        )
    if not scales.is_contiguous() and (scales.dim() != 2 or scales.stride() != (1, scales.shape[0])):
        raise ValueError(f"{name} must be contiguous, or the .T of that, but its strides are {scales.stride()}")


def _flat(scales: Tensor) -> Tensor:
    """The bytes in the order of memory."""
    return (scales if scales.is_contiguous() else scales.T).view(torch.uint8).reshape(-1)


def _run(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    alpha: Tensor | None,
    dtype: torch.dtype,
    batch_invariant: bool,
    out: Tensor | None = None,
) -> Tensor:
    if out is not None:
        mark_written(out)
    if a.is_cuda:
        half_k, n = b.shape
        return runner_for(n, 2 * half_k, dtype, batch_invariant, a.get_device()).run(
            a, b, a_scales, b_scales, alpha, out
        )
    if a.is_meta:
        y = _shape_only(a, b, a_scales, b_scales, alpha, dtype)
    else:
        operands = a.view(torch.uint8), b.view(torch.uint8).T, _flat(a_scales), _flat(b_scales)
        y = mm_reference(*operands, None if alpha is None else alpha.reshape(-1, 1), None, dtype)
    return y if out is None else out.copy_(y)


def _shape_only(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, alpha: Tensor | None, dtype: torch.dtype, *_: object
) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)


_INPUTS = "Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? alpha, ScalarType dtype, bool batch_invariant"
define_op_with_out("mm_fp4", _INPUTS, _run, _shape_only)
