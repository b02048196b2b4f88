"""Sends an attention call to the kernels, to the CPU reference, or to the torch op that tracing sees."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import require_tensor
from ..autograd import forward_only, mark_written
from ..tracing import define_op, is_eager
from .call import Inputs, Options, result_dtype, result_shapes
from .checks import check_ranks, describe
from .reference import attention_reference
from .runner import run

# The ops' schemas have the inputs of sparse attention last, after the options and `out`.
DENSE_INPUTS = Inputs._fields.index("gather_kv_indices")
LEADING = DENSE_INPUTS + len(Options._fields)


def attend(inputs: Inputs, options: Options, out: Tensor | None) -> Any:
    if is_eager(inputs.q, inputs.k, inputs.v):
        result = run_on_any_device(inputs, options, out)
    else:
        check_ranks(inputs)
        tensors = [None if tensor is None else tensor.detach() for tensor in inputs]
        arguments, chosen = (*tensors[:DENSE_INPUTS], *options), tensors[DENSE_INPUTS:]
        if out is None:
            result = torch.ops.nvrtc_kernels.attention(*arguments, *chosen)
        else:
            require_tensor("out", out)
            result = out, torch.ops.nvrtc_kernels.attention_out(*arguments, out, *chosen)
    if inputs.q.requires_grad or inputs.k.requires_grad or inputs.v.requires_grad:
        result = forward_only(result[0], out, "attention", inputs.q, inputs.k, inputs.v, inputs.qv), result[1]
    return result if options.return_lse else result[0]


def run_on_any_device(inputs: Inputs, options: Options, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if inputs.q.is_cuda:
        result = run(inputs, options, out)
        if out is not None:
            mark_written(out)
        return result
    _, sizes = describe(inputs, options, out)
    fresh, lse = _empty_results(inputs.q, inputs.v, True, out)
    if inputs.q.is_meta:
        return fresh if out is None else out, lse
    # The reference writes as it goes, and `out` may overlap an input.
    y = fresh.zero_() if out is None else fresh.copy_(out)
    attention_reference(inputs, options, sizes, y, lse.fill_(-torch.inf))
    return y if out is None else out.copy_(y), lse


def _empty_results(q: Tensor, v: Tensor, with_lse: bool, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    out_shape, lse_shape = result_shapes(q, v)
    lse = q.new_empty(lse_shape if with_lse else 0, dtype=torch.float32)
    return q.new_empty(out_shape, dtype=result_dtype(q, out)), lse


def unflatten(arguments: tuple[Any, ...], chosen: tuple[Any, ...] = ()) -> tuple[Inputs, Options]:
    return Inputs(*arguments[:DENSE_INPUTS], *chosen), Options(*arguments[DENSE_INPUTS:LEADING])


def _op(arguments: tuple[Any, ...], out: Tensor | None, *chosen: Any) -> tuple[Tensor, Tensor]:
    inputs, options = unflatten(arguments, chosen)
    result, lse = run_on_any_device(inputs, options, out)
    return result, lse if lse is not None and options.return_lse else result.new_empty(0, dtype=torch.float32)


def fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options = unflatten(arguments)
    return _empty_results(inputs.q, inputs.v, options.return_lse)


SIGNATURE = ", ".join(f"Tensor{'?' * (index >= 3)} {Inputs._fields[index]}" for index in range(DENSE_INPUTS)) + (
    ", float? softmax_scale, SymInt left, SymInt right, SymInt attention_chunk, float softcap, int num_splits"
    ", int sm_margin, bool return_lse, int ver, SymInt? max_seqlen_q, SymInt? cache_seqlens"
)
_CHOSEN = ", ".join(f"Tensor? {name}=None" for name in Inputs._fields[DENSE_INPUTS:])
define_op(
    "attention",
    f"({SIGNATURE}, {_CHOSEN}) -> (Tensor, Tensor)",
    lambda *arguments: _op(arguments, None, *arguments[LEADING:]),
    fake,
)
define_op(
    "attention_out",
    f"({SIGNATURE}, Tensor(a!) out, {_CHOSEN}) -> Tensor",
    lambda *arguments: _op(arguments, *arguments[LEADING:])[1],
    lambda *arguments: fake(*arguments)[1],
)
