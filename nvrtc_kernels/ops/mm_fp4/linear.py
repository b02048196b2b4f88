"""nk.linear for a weight with an input_scale: the activations are quantised, and then multiplied."""

import torch
from torch import Tensor

from ...quant.w4a4 import codes_of, codes_offset
from .reference import mm_reference, quantize_reference
from .runner import quantizer_for, runner_for


def load_all(n: int, k: int, dtype: torch.dtype, batch_invariant: bool, device: int) -> None:
    _ = quantizer_for(k, dtype, device).kernel
    runner_for(n, k, dtype, batch_invariant, device).load_all()


def run(
    x: Tensor, packed: Tensor, factors: Tensor, bias: Tensor | None, n: int, batch_invariant: bool, out: Tensor | None
) -> Tensor:
    """`factors` has each row's global scale times the input_scale, and then the input_scale."""
    k = x.shape[-1]
    if x.is_cuda:
        device = x.get_device()
        a, a_scales = quantizer_for(k, x.dtype, device).run(x, factors, True, True, scale_index=n, clear_padding=False)
        runner, bias = runner_for(n, k, x.dtype, batch_invariant, device), None if bias is None else bias.contiguous()
        return runner.launch(a, a_scales, packed, packed, None, factors, bias, out, codes_offset(packed, n, k))
    a, a_scales = quantize_reference(x.reshape(-1, k), factors[n], True, True)
    y = mm_reference(a, codes_of(packed, n, k), a_scales.flatten(), packed, factors[:n], bias, x.dtype)
    y = y.view(*x.shape[:-1], n)
    return y if out is None else out.copy_(y)
