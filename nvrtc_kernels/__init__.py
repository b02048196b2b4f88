"""Inference kernels specialised per model shape and GPU, compiled by NVRTC at first use.

Importing this package imports no torch, touches no driver and writes nothing: each name loads when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .errors import CacheMissError as CacheMissError
    from .errors import CompileError as CompileError
    from .errors import DriverError as DriverError
    from .errors import KernelError as KernelError
    from .errors import UnsupportedError as UnsupportedError
    from .jit.stats import stats as stats
    from .ops.attention.api import flash_attn_func as flash_attn_func
    from .ops.attention.api import flash_attn_varlen_func as flash_attn_varlen_func
    from .ops.attention.api import flash_attn_with_kvcache as flash_attn_with_kvcache
    from .ops.attention.explain import explain_attention as explain_attention
    from .ops.attention.merge import merge_state as merge_state
    from .ops.custom.op import CustomKernel as CustomKernel
    from .ops.custom.problem import TensorArg as TensorArg
    from .ops.linear.explain import explain_linear as explain_linear
    from .ops.linear.module import QuantLinear as QuantLinear
    from .ops.linear.normed import norm_linear as norm_linear
    from .ops.linear.op import linear as linear
    from .ops.mm_fp4.op import mm_fp4 as mm_fp4
    from .ops.mm_fp4.quantize import fp4_quantize as fp4_quantize
    from .ops.moe.op import moe as moe
    from .ops.preload import preload as preload
    from .ops.router.op import route as route
    from .ops.rowwise.op import rms_norm as rms_norm
    from .quant.packed import PackedWeight as PackedWeight
    from .quant.packed import dequantize as dequantize
    from .quant.packed import pack_weight as pack_weight
    from .quant.quantize import quantize as quantize
    from .quant.shards import cut_shard as cut_shard
    from .quant.shards import fuse_shards as fuse_shards
    from .warmup.prewarm import prewarm as prewarm

__version__ = "0.1.0"

_HOMES = {
    "CacheMissError": ".errors",
    "CompileError": ".errors",
    "DriverError": ".errors",
    "KernelError": ".errors",
    "UnsupportedError": ".errors",
    "stats": ".jit.stats",
    "prewarm": ".warmup.prewarm",
    "flash_attn_func": ".ops.attention.api",
    "flash_attn_varlen_func": ".ops.attention.api",
    "flash_attn_with_kvcache": ".ops.attention.api",
    "explain_attention": ".ops.attention.explain",
    "merge_state": ".ops.attention.merge",
    "CustomKernel": ".ops.custom.op",
    "TensorArg": ".ops.custom.problem",
    "explain_linear": ".ops.linear.explain",
    "QuantLinear": ".ops.linear.module",
    "linear": ".ops.linear.op",
    "norm_linear": ".ops.linear.normed",
    "preload": ".ops.preload",
    "mm_fp4": ".ops.mm_fp4.op",
    "fp4_quantize": ".ops.mm_fp4.quantize",
    "moe": ".ops.moe.op",
    "route": ".ops.router.op",
    "rms_norm": ".ops.rowwise.op",
    "PackedWeight": ".quant.packed",
    "dequantize": ".quant.packed",
    "pack_weight": ".quant.packed",
    "quantize": ".quant.quantize",
    "cut_shard": ".quant.shards",
    "fuse_shards": ".quant.shards",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
