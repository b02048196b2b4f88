"""The engines' FlashAttention calls on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...ops.attention.api import flash_attn_varlen_func, flash_attn_with_kvcache
from ...ops.attention.problem import AttentionProblem
from ...ops.attention.runner import preload
from ...quant.formats import dtype_name
from ...warmup.engine_rule import Situation
from . import policy
from .engine import Engine

FP8 = torch.float8_e4m3fn
# Ours for an engine's argument, or None for one that cannot change the result. SGLang's names are ours.
_SHARED = "cu_seqlens_q cu_seqlens_k max_seqlen_q seqused_k softmax_scale causal window_size softcap num_splits out"
_SHARED += " q_descale k_descale v_descale return_softmax_lse"
_NAMES: dict[str, str | None] = {name: name for name in _SHARED.split()}
_NAMES |= dict.fromkeys(("max_seqlen_k", "scheduler_metadata"))
_VLLM_NAMES = _NAMES | {"q_v": "qv", "block_table": "page_table", "s_aux": "sinks"}
_VLLM_NAMES |= dict.fromkeys(("fa_version", "deterministic", "cp_rank", "cp_tot_seqused_k"))
_SGLANG_NAMES = _NAMES | {name: name for name in ("qv", "page_table", "sinks", "cache_seqlens", "seqused_q")}
_SGLANG_NAMES |= {"attention_chunk": "attention_chunk", "sm_margin": "sm_margin"}
_SGLANG_NAMES |= dict.fromkeys(("ver", "pack_gqa", "cu_seqlens_k_new"))  # our default softmax is the faster one


def vllm_varlen(q: Tensor, k: Tensor, v: Tensor, *, cp_world_size: int = 1, **given: Any) -> Any:
    if cp_world_size != 1:
        raise UnsupportedError("it interleaves keys among ranks (cp_world_size)")
    options: dict[str, Any] = {"num_splits": 0}
    options |= _translate(q, k, given, _VLLM_NAMES)
    if options.get("softmax_scale") is None:  # vLLM's default leaves out q_v's size
        options["softmax_scale"] = q.shape[-1] ** -0.5
    return flash_attn_varlen_func(q, k, v, **options)


def sglang_varlen(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
    return flash_attn_varlen_func(q, k, v, **_translate(q, k, given, _SGLANG_NAMES))


def sglang_kvcache(q: Tensor, k_cache: Tensor, v_cache: Tensor, **given: Any) -> Any:
    return flash_attn_with_kvcache(q, k_cache, v_cache, **_translate(q, k_cache, given, _SGLANG_NAMES))


def refuse_unless_off(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int | float) and value == 0):
            raise UnsupportedError(f"it sets {name}")


def _translate(q: Tensor, k: Tensor, given: dict[str, Any], names: dict[str, str | None]) -> dict[str, Any]:
    options = {}
    for name, value in given.items():
        if ours := names.get(name):
            options[ours] = value
        elif value is not None and name not in names:
            refuse_unless_off({name: value})
    # Engines pass descales for 16-bit tensors too, and FlashAttention ignores those.
    if q.dtype != FP8:
        options["q_descale"] = None
    if k.dtype != FP8:
        options["k_descale"] = options["v_descale"] = None
    return options


def situation_of(engine: Engine) -> Situation:
    return Situation(policy.capability(), is_deterministic=engine.is_deterministic())


def _traits(tensors: tuple[Tensor, ...], given: dict[str, Any]) -> dict[str, Any]:
    """What the engine rule asks about a call."""
    q = tensors[0] if tensors else given["q"]
    k = tensors[1] if len(tensors) > 1 else given.get("k_cache", given.get("k"))
    paged = given.get("block_table", given.get("page_table")) is not None
    return {"paged": paged, "fp8": k is not None and k.dtype == FP8, "head_dim": q.shape[-1]}


def attend(engine: Engine, ours: Callable[..., Any], theirs: Callable[..., Any], *tensors: Any, **given: Any) -> Any:
    """Our checks come before any write, so a call that they refuse can still go to the engine."""
    situation = situation_of(engine)
    try:
        if reason := situation.reason_to_leave_attention(**_traits(tensors, given)):
            raise UnsupportedError(reason)
        return ours(*tensors, **(given | {"num_splits": 1} if situation.is_deterministic else given))
    except (UnsupportedError, TypeError, ValueError) as error:
        engine.keeps("an attention call", error)
    return theirs(*tensors, **given)


def load(
    engine: Engine,
    sizes: tuple[int, int, int, int],  # heads, KV heads, and the head dims of K and V
    dtype: torch.dtype,
    *,
    page_size: int = 0,
    fp8: bool = False,
    softcap: float | None = None,
    absorbed: bool = False,
    sparse: bool = False,
) -> bool:
    """Loads a layer's kernels. Returns whether it has any."""
    what = "sparse " * sparse + "attention with {}/{} heads of {}/{}".format(*sizes)
    what += f" and pages of {page_size}" * bool(page_size)
    rule = situation_of(engine).reason_to_leave_attention
    if reason := rule(paged=page_size > 0, head_dim=sizes[2], sparse_heads=sizes[0] * sparse):
        engine.keeps(what, reason)
        return False
    try:
        # FP8 queries give bf16 unless the call has an `out`.
        names = dict.fromkeys(
            map(dtype_name, (dtype, torch.bfloat16) if fp8 and policy.capability() != 75 else (dtype,))
        )
        traits = fp8 and not sparse, page_size, bool(softcap), absorbed
        # An engine rounds the queries too, unless the layer's scales forbid it.
        problems = [
            AttentionProblem(*sizes, name, *traits, fp8_q=fp8_q, sparse=sparse, scaled_v=fp8 and sparse)
            for name in names
            for fp8_q in dict.fromkeys([False, fp8 and not absorbed])
        ]
    except (ValueError, UnsupportedError) as error:
        engine.keeps(what, error)
        return False
    try:
        for problem in problems:
            load_problem(problem)
    except UnsupportedError as error:
        engine.keeps(what, error)
        return False
    engine.say(f"serves {what}")
    return True


def load_problem(problem: AttentionProblem) -> None:
    if torch.cuda.is_available():
        preload(problem, torch.cuda.current_device())
