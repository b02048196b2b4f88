"""Our weights as the layers of Humming, the peer for quantised GEMMs."""

import copy
import importlib.util
import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...quant.formats import Format
from ...quant.formats.codec import Checkpoint, nibbles

_COMPARED = {"nvfp4", "fp8"} | {f"int4_g{group}{kind}" for group in (32, 64, 128) for kind in ("", "_zp")}
_COMPARED_WITH_FP8 = {"mxfp4", "int4_g128"}
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def serves(format: Format, fp8: bool = False) -> bool:
    """Whether Humming is installed, and is compared on this format, with FP8 activations or with 16-bit ones."""
    return format.name in (_COMPARED_WITH_FP8 if fp8 else _COMPARED) and importlib.util.find_spec("humming") is not None


def layers(stored: Checkpoint, dtype: torch.dtype, copies: int, pad_n: int = 256, fp8: bool = False) -> list[Any]:
    """Copies of a weight or of a stack."""
    from humming.layer import HummingLayer

    config, tensors = _as_checkpoint(stored)
    layer = HummingLayer(
        shape_n=stored.shape[-2],
        shape_k=stored.shape[-1],
        num_experts=stored.shape[0] if len(stored.shape) == 3 else None,
        weight_config=config,
        input_config={"dtype": "float8e4m3", "group_size": 0} if fp8 else None,
        torch_dtype=dtype,
        pad_n_to_multiple=pad_n,
        pad_k_to_multiple=128,
    ).cuda()
    for name, tensor in tensors.items():
        getattr(layer, name).data.copy_(tensor)
    layer.transform()
    twins = [copy.copy(layer) for _ in range(copies)]
    for twin in twins:
        twin._parameters, twin._buffers = copy.deepcopy((layer._parameters, layer._buffers))
    return twins


def _as_checkpoint(stored: Checkpoint) -> tuple[dict[str, object], dict[str, Tensor]]:
    """The config and the tensors of a ModelOpt, FP8, MXFP4, GPTQ or AWQ checkpoint."""
    weight, scale, global_scale = stored.tensors()
    if global_scale is not None:
        tensors = {"weight": weight, "weight_scale": scale, "weight_scale_2": global_scale}
        return {"quant_method": "modelopt", "quant_algo": "nvfp4"}, tensors
    if stored.format.name in ("fp8", "mxfp4"):
        return {"quant_method": stored.format.name}, {"weight": weight, "weight_scale": scale}
    config: dict[str, object] = {"bits": 4, "group_size": stored.format.group}
    if stored.zero_point is None:
        tensors = {"qweight": weight.view(torch.int32).mT, "scales": scale.mT}
        return config | {"quant_method": "gptq", "sym": True}, tensors
    tensors = {"qweight": _awq_words(nibbles(weight)), "scales": scale.mT, "qzeros": _awq_words(stored.zero_point)}
    return config | {"quant_method": "awq", "zero_point": True}, tensors


def _awq_words(codes: Tensor) -> Tensor:
    mixed = torch.unflatten(codes.mT, -1, (-1, 8))[..., _AWQ_ORDER].flatten(-2)
    return (mixed[..., 0::2] | mixed[..., 1::2] << 4).contiguous().view(torch.int32)


def dense(layer: Any, pdl: bool) -> Callable[[Tensor], Tensor]:
    """A dense layer's GEMM uses PDL only if its tuning says so. The rest of the tuning is Humming's own choice."""
    from humming.tune import get_heuristics_config

    @cache
    def tuning(rows: int) -> str:
        return json.dumps([[0, rows, get_heuristics_config(layer.humming_config, rows) | {"use_pdl": pdl}]])

    return lambda x: layer(x, tuning_config=tuning(len(x)), use_pdl=pdl)


def indexed(layer: Any, ids: Tensor, top_k: int, pdl: bool) -> Callable[[Tensor], Tensor]:
    """One of Humming's GEMMs, with the tuning that its own heuristics choose for this many routes."""
    from humming.tune import get_heuristics_config

    routes, ranges = ids.numel(), get_heuristics_config(layer.humming_config, gemm_type="indexed")
    tuning = next(tuning for above, most, tuning in ranges if above < routes <= most)
    size = tuning["block_shape"][0]
    experts, order = ids.flatten().long().sort(stable=True)
    counts = experts.bincount(minlength=layer.num_experts)
    blocks = (counts + size - 1) // size
    gaps = blocks * size - counts
    sorted_ids = ids.new_full((int(blocks.sum()) * size,), routes)
    sorted_ids[torch.arange(routes, device=ids.device) + (gaps.cumsum(0) - gaps)[experts]] = order.int()
    return partial(
        layer,
        sorted_ids=sorted_ids,
        expert_ids=torch.repeat_interleave(blocks).int(),
        num_tokens_padded=ids.new_tensor(len(sorted_ids)),
        top_k=top_k,
        valid_shape_m=routes,
        compute_config=json.dumps({"gemm_type": "indexed"}),
        tuning_config=json.dumps(tuning | {"use_pdl": pdl}),
    )
