"""Times products of four-bit operands."""

import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import KernelError
from ...ops.mm_fp4.op import mm_fp4
from ...ops.mm_fp4.problem import MmFp4Problem
from ...ops.mm_fp4.quantize import fp4_quantize
from ...ops.mm_fp4.reference import mm_reference
from ...quant.packed import TORCH_DTYPES
from .contenders import relative_error
from .floor import floor_us
from .linear import Cell, time_layers
from .timing import copies_for, host_us

_GLOBAL_SCALE = 400.0  # leaves room for the largest of a few billion Gaussian values
_WORST_ERROR = 5e-3  # bf16's rounding explains 2e-3


def gaussian_operand(rows: int, k: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    dense = torch.randn(rows, k, dtype=torch.float16, device=device)
    return fp4_quantize(dense, dense.new_full((1,), _GLOBAL_SCALE, dtype=torch.float32))


def measure(
    problem: MmFp4Problem, rows: Sequence[int], *, interleaved: bool = False, host: bool = False
) -> Iterator[Cell]:
    """Checks, then times, every contender at each number of rows. Quantising the activations is not timed."""
    torch.manual_seed(0)
    n, k = problem.n, problem.k
    dtype = TORCH_DTYPES[problem.dtype]
    b, b_scales = gaussian_operand(n, k, "cuda")
    nbytes = n * k * 9 // 16
    weights: list[dict[str, Any]] = [
        {"b": b.clone().T, "b_descale": b_scales.clone().T} for _ in range(copies_for(nbytes))
    ]
    alpha = torch.tensor([_GLOBAL_SCALE**-2 * k**-0.5], device="cuda")
    between = partial(torch.zeros(4096, dtype=dtype, device="cuda").add_, 1)
    floor, interleaved_floor = floor_us(nbytes), floor_us(nbytes, between) if interleaved else None
    for m in rows:
        a, a_scales = gaussian_operand(m, k, "cuda")
        exact = mm_reference(a, b, a_scales.flatten(), b_scales.flatten(), alpha, None, torch.float32)
        shared: dict[str, Any] = {"a_descale": a_scales, "alpha": alpha, "out_dtype": dtype}
        shared |= {"batch_invariant": True} if problem.batch_invariant else {}
        cell = Cell(n, k, "nvfp4", problem.dtype, m, {"floor": floor}, {}, {}, {})
        if interleaved_floor is not None:
            cell.interleaved_us["floor"] = interleaved_floor
        for name, function in ({"ours": mm_fp4} | _flashinfer(a, shared | weights[0])).items():
            layers = [partial(function, **shared, **weight) for weight in weights]
            cell.errors[name] = error = relative_error(layers[-1](a), exact)
            if not error < _WORST_ERROR:
                raise KernelError(f"{name} is wrong for {problem} at {m} rows: relative error {error}")
            cell.us[name] = time_layers(layers, a)
            if interleaved:
                cell.interleaved_us[name] = time_layers(layers, a, between)
            if host:
                (cell.host_us[name],) = host_us([partial(layers[0], a)])
        yield cell


def _flashinfer(a: Tensor, arguments: dict[str, Any]) -> dict[str, Callable[..., Tensor]]:
    """FlashInfer's mm_fp4, tuned for this call, if it is installed and serves this GPU."""
    major, minor = torch.cuda.get_device_capability()
    if importlib.util.find_spec("flashinfer") is None:
        return {}
    try:
        flashinfer = importlib.import_module("flashinfer")
        if not flashinfer.mm_fp4.is_compute_capability_supported(10 * major + minor):
            return {}
        with flashinfer.autotune():
            flashinfer.mm_fp4(a, **arguments)
    except Exception as error:  # it compiles at first use, which needs a toolkit
        warnings.warn(f"FlashInfer is left out: {type(error).__name__}: {error}", RuntimeWarning, stacklevel=2)
        return {}
    return {"flashinfer": flashinfer.mm_fp4}
