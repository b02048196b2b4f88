"""A model's attention layers, with the heads that one rank runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..checkpoints.json_files import field
from ..ops.attention.problem import MAX_HEADS
from .families import Config

VISION = "vision attention"
SPARSE_HEADS = 64  # the engines pad a rank's heads to a multiple of this for FlashMLA's main sparse kernels
_SPARSE_DIMS = 64, 512
_ALIASES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head",),
    "head_dim": ("attention_head_dim",),
}
# Where some layers have other heads, as in MiMo and Gemma 4: the keys that stand in for the usual ones.
_OTHER_KINDS = {
    "sliding-window attention": {
        key: f"swa_{key}" for key in ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    },
    "global attention": {"num_key_value_heads": "num_global_key_value_heads", "head_dim": "global_head_dim"},
}


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    softcap: bool = False
    absorbed: bool = False  # latent attention on its compressed cache, which is always paged
    cached: bool = True  # whether an engine runs it on its paged cache too
    sparse: bool = False  # latent attention over chosen keys, which see the cache as one long sequence


def has_attention(values: dict[str, Any]) -> bool:
    return any(values.get(name) for name in ("num_attention_heads", *_ALIASES["num_attention_heads"]))


def attention_layers(values: dict[str, Any], tp: int) -> Iterator[tuple[str, Attention]]:
    """By the fields that most families share. Windows and sinks are run-time arguments, so they need no listing."""
    c = _config(values)
    all_heads = c.size("num_attention_heads", most=MAX_HEADS)
    heads, softcap = _per_rank(all_heads, tp), bool(values.get("attn_logit_softcapping"))
    if rank := c.size("kv_lora_rank", 0):
        plain, rotary, value = map(c.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        yield "latent attention, expanded", Attention(heads, heads, plain + rotary, value, softcap, cached=False)
        yield "latent attention, absorbed", Attention(heads, 1, rotary, rank, softcap, absorbed=True)
        if values.get("index_topk") and (rotary, rank) == _SPARSE_DIMS:
            padded = -(-heads // SPARSE_HEADS) * SPARSE_HEADS
            yield "latent attention, sparse", Attention(padded, 1, rotary, rank, False, True, cached=False, sparse=True)
    else:
        yield "attention", _ordinary(c, tp, softcap)
        for name, keys in _OTHER_KINDS.items():
            if own := {usual: values[key] for usual, key in keys.items() if values.get(key)}:
                yield name, _ordinary(_config(values | own), tp, softcap)
    vision = field(values, "vision_config", dict, {})
    if tp == 1 and (has_attention(vision) or vision.get("num_heads")):
        c = _config(vision | {"hidden_size": vision.get("embed_dim") or vision.get("hidden_size")})
        heads = c.size("num_attention_heads", vision.get("num_heads"))
        dim = c.size("head_dim", c.hidden // heads)
        yield VISION, Attention(heads, heads, dim, dim, cached=False)


def _ordinary(c: Config, tp: int, softcap: bool) -> Attention:
    heads = c.size("num_attention_heads", most=MAX_HEADS)
    dim, kv_heads = c.size("head_dim", c.hidden // heads), c.size("num_key_value_heads", heads)
    return Attention(
        _per_rank(heads, tp), _per_rank(kv_heads, tp, shared=True), dim, c.size("v_head_dim", dim), softcap
    )


def _per_rank(heads: int, tp: int, shared: bool = False) -> int:
    if heads % tp and not (shared and tp % heads == 0):
        raise ValueError(f"at tp={tp}, its {heads} {'KV ' * shared}heads do not divide among the ranks")
    return max(1, heads // tp)


def _config(values: dict[str, Any]) -> Config:
    usual = {name: values[alias] for name, aliases in _ALIASES.items() for alias in aliases if values.get(alias)}
    given = {name: value for name, value in values.items() if value is not None}
    return Config(usual | given | {"model_type": str(values.get("model_type"))})
