"""The linear layers of the model families that we know, from their configs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..checkpoints.json_files import field, strings
from ..quant.formats import MAX_DIM, MAX_EXPERTS, ceil_div
from ..quant.gated import ACTIVATIONS
from .projections import Group, Projection, Span, column, row

MAX_LAYERS = 1024
_NAMED, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
# nk.moe's name for an activation, by transformers' name and whether the experts are gated.
_ACTIVATIONS = {("silu", True): "swiglu", ("swish", True): "swiglu", ("swigluoai", True): "swiglu_oai"}
_ACTIVATIONS |= {("gelu_pytorch_tanh", True): "geglu", ("gelu_new", True): "geglu", ("relu2", False): "relu2"}


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.type: str = values["model_type"].lower()
        self.hidden = self.size("hidden_size")

    def size(self, name: str, default: int | None = None, most: int = MAX_DIM) -> int:
        """Positive, unless the default is 0."""
        value = default if self.values.get(name) is None else self.values[name]
        if value is None:
            raise ValueError(f"the config has no {name}, which a {self.type} model needs")
        least = 0 if default == 0 else 1
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"the config's {name} must be an integer from {least} to {most}, not {str(value)[:80]!r}")
        return value

    def layers(self, extra: str = "") -> Iterator[tuple[int, str]]:
        """Each layer's index and module. `extra` counts the layers that predict further tokens."""
        count = self.size("num_hidden_layers", most=MAX_LAYERS) + (self.size(extra, 0, MAX_LAYERS) if extra else 0)
        return ((index, f"model.layers.{index}") for index in range(count))


def _attention(c: Config, module: str, gated: bool = False) -> Iterator[Group]:
    heads = c.size("num_attention_heads")
    dim = c.size("head_dim", c.values.get("attention_head_dim") or c.hidden // heads)
    kv = Span(c.size("num_key_value_heads", heads), dim, replicable=True)
    q = column("q_proj", c.hidden, Span(heads, 2 * dim if gated else dim))
    yield Group(module, (q, column("k_proj", c.hidden, kv), column("v_proj", c.hidden, kv)), "qkv_proj")
    yield Group(module, (row("o_proj", c.hidden, Span(heads, dim)),))


def _mlp(
    module: str, hidden: int, width: int | Span, *, gated: bool = True, experts: int = 0, names: Sequence[str] = _NAMED
) -> Iterator[Group]:
    span = Span(width) if isinstance(width, int) else width
    ups = tuple(column(name, hidden, span) for name in names[not gated : 2])
    yield Group(module, ups, "gate_up_proj" if gated else "", experts)
    yield Group(module, (row(names[2], hidden, span),), "", experts)


def _routed(
    c: Config, module: str, experts: int, width: int, *, hidden: int = 0, gated: bool = True
) -> Iterator[Group]:
    yield Group(module, (Projection("gate", experts, c.hidden, by_default=False),))
    yield from _mlp(f"{module}.experts", hidden or c.hidden, width, gated=gated, experts=experts)


def _qwen_mlp(c: Config, module: str, index: int) -> Iterator[Group]:
    experts = c.size("num_experts", 0, MAX_EXPERTS) or c.size("num_local_experts", 0, MAX_EXPERTS)
    if (
        not experts
        or index in field(c.values, "mlp_only_layers", list, [])
        or (index + 1) % c.size("decoder_sparse_step", 1)
    ):
        yield from _mlp(module, c.hidden, c.size("intermediate_size"))
        return
    yield from _routed(c, module, experts, c.size("moe_intermediate_size"))
    if shared := c.size("shared_expert_intermediate_size", 0):
        yield from _mlp(f"{module}.shared_expert", c.hidden, shared)


def _llama_or_qwen(c: Config) -> Iterator[Group]:
    for index, layer in c.layers():
        yield from _attention(c, f"{layer}.self_attn")
        yield from _qwen_mlp(c, f"{layer}.mlp", index)


def _gated_delta(c: Config, module: str) -> Iterator[Group]:
    key = Span(c.size("linear_num_key_heads"), c.size("linear_key_head_dim"))
    value = Span(c.size("linear_num_value_heads"), c.size("linear_value_head_dim"))
    gate = Span(value.units)
    if c.type == "qwen3_next":  # stored fused
        yield Group(module, (column("in_proj_qkvz", c.hidden, key, key, value, value),))
        yield Group(module, (column("in_proj_ba", c.hidden, gate, gate),))
    else:
        yield Group(
            module,
            (column("in_proj_qkv", c.hidden, key, key, value), column("in_proj_z", c.hidden, value)),
            "in_proj_qkvz",
        )
        yield Group(module, (column("in_proj_b", c.hidden, gate), column("in_proj_a", c.hidden, gate)), "in_proj_ba")
    yield Group(module, (row("out_proj", c.hidden, value),))


def _qwen_hybrid(c: Config) -> Iterator[Group]:
    kinds, gated = strings(c.values, "layer_types"), field(c.values, "attn_output_gate", bool, True)
    for index, layer in c.layers():
        linear = (
            kinds[index] == "linear_attention"
            if index < len(kinds)
            else (index + 1) % c.size("full_attention_interval", 4)
        )
        yield from _gated_delta(c, f"{layer}.linear_attn") if linear else _attention(c, f"{layer}.self_attn", gated)
        yield from _qwen_mlp(c, f"{layer}.mlp", index)
    for index in range(c.size("mtp_num_hidden_layers", 0, MAX_LAYERS)):
        yield from _attention(c, f"mtp.layers.{index}.self_attn", gated)
        yield from _qwen_mlp(c, f"mtp.layers.{index}.mlp", index)


def _nemotron_mixer(c: Config, module: str, kind: str) -> Iterator[Group]:
    if kind in ("M", "mamba", "linear_attention"):
        inner = Span(c.size("mamba_num_heads"), c.size("mamba_head_dim"))
        state = Span(c.size("n_groups"), c.size("ssm_state_size"), replicable=True)
        yield Group(module, (column("in_proj", c.hidden, inner, inner, state, state, Span(inner.units)),))
        yield Group(module, (row("out_proj", c.hidden, inner),))
    elif kind in ("*", "attention", "full_attention"):
        yield from _attention(c, module)
    elif kind in ("-", "mlp"):
        yield from _mlp(module, c.hidden, c.size("intermediate_size"), gated=False)
    elif kind in ("E", "moe"):
        latent, experts = c.size("moe_latent_size", 0), c.size("n_routed_experts", most=MAX_EXPERTS)
        yield from _routed(c, module, experts, c.size("moe_intermediate_size"), hidden=latent, gated=False)
        yield from _mlp(
            f"{module}.shared_experts", c.hidden, c.size("moe_shared_expert_intermediate_size"), gated=False
        )
        if latent:
            yield Group(
                module,
                (Projection("fc1_latent_proj", latent, c.hidden), Projection("fc2_latent_proj", c.hidden, latent)),
            )
    else:
        raise ValueError(f"the config has a Nemotron-H layer of unknown kind {kind!r}")


def _nemotron_h(c: Config) -> Iterator[Group]:
    for root, prefix in (("model", ""), ("mtp", "mtp_")):
        kinds = field(c.values, f"{prefix}hybrid_override_pattern", str, "") or strings(
            c.values, f"{prefix}layers_block_type"
        )
        if not (root == "mtp" or kinds) or len(kinds) > MAX_LAYERS:
            raise ValueError(f"the config's {prefix}hybrid_override_pattern must list from 1 to {MAX_LAYERS} layers")
        for index, kind in enumerate(kinds):
            yield from _nemotron_mixer(c, f"{root}.layers.{index}.mixer", kind)


def _latent_attention(c: Config, module: str) -> Iterator[Group]:
    heads, plain, rotary, value = map(
        c.size, ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    q_rank, kv_rank = c.size("q_lora_rank", 0), c.size("kv_lora_rank")
    kv_a = Projection("kv_a_proj_with_mqa", kv_rank + rotary, c.hidden)
    yield (
        Group(module, (Projection("q_a_proj", q_rank, c.hidden), kv_a), "fused_qkv_a_proj")
        if q_rank
        else Group(module, (kv_a,))
    )
    q = column("q_b_proj" if q_rank else "q_proj", q_rank or c.hidden, Span(heads, plain + rotary))
    yield Group(
        module,
        (q, column("kv_b_proj", kv_rank, Span(heads, plain + value)), row("o_proj", c.hidden, Span(heads, value))),
    )


def _deepseek(c: Config) -> Iterator[Group]:
    experts = c.size("n_routed_experts", 0, MAX_EXPERTS)
    for index, layer in c.layers("num_nextn_predict_layers"):
        yield from _latent_attention(c, f"{layer}.self_attn")
        if not experts or index < c.size("first_k_dense_replace", 0) or index % c.size("moe_layer_freq", 1):
            yield from _mlp(f"{layer}.mlp", c.hidden, c.size("intermediate_size"))
            continue
        yield from _routed(c, f"{layer}.mlp", experts, c.size("moe_intermediate_size"))
        if shared := c.size("n_shared_experts", 0):
            yield from _mlp(f"{layer}.mlp.shared_experts", c.hidden, shared * c.size("moe_intermediate_size"))


def _deepseek_v4(c: Config) -> Iterator[Group]:
    """Its compressors and its indexer's weights_proj are never quantised, although its config does not say so."""
    heads, dim, rank, groups = map(c.size, ("num_attention_heads", "head_dim", "q_lora_rank", "o_groups"))
    outputs, width = Span(groups, c.size("o_lora_rank")), c.size("moe_intermediate_size")
    drafts = [f"mtp.{index}" for index in range(c.size("num_nextn_predict_layers", 0, MAX_LAYERS))]
    ratios = field(c.values, "compress_ratios", list, [])
    for index, layer in enumerate([*(layer for _, layer in c.layers()), *drafts]):
        at = f"{layer}.attn"
        yield Group(at, (Projection("wq_a", rank, c.hidden), Projection("wkv", dim, c.hidden)), "fused_wqa_wkv")
        yield Group(at, (column("wq_b", rank, Span(heads, dim)), column("wo_a", heads * dim // groups, outputs)))
        yield Group(at, (row("wo_b", c.hidden, outputs),))
        if ratios[index : index + 1] == [4]:
            yield Group(
                f"{at}.indexer", (Projection("wq_b", c.size("index_n_heads") * c.size("index_head_dim"), rank),)
            )
        experts = c.size("n_routed_experts", most=MAX_EXPERTS)
        yield from _mlp(f"{layer}.ffn.experts", c.hidden, width, experts=experts, names=_NUMBERED)
        if shared := c.size("n_shared_experts", 0):
            yield from _mlp(f"{layer}.ffn.shared_experts", c.hidden, shared * width, names=_NUMBERED)
    for layer in drafts:
        yield Group(layer, tuple(Projection(name, c.hidden, c.hidden) for name in ("e_proj", "h_proj")))


def _gpt_oss(c: Config) -> Iterator[Group]:
    for _, layer in c.layers():
        yield from _attention(c, f"{layer}.self_attn")
        experts = c.size("num_local_experts", most=MAX_EXPERTS)
        width = Span(ceil_div(c.size("intermediate_size"), 32), 32, padded=True)
        yield from _mlp(f"{layer}.mlp.experts", c.hidden, width, experts=experts)


def _activation_name(values: dict[str, Any]) -> Any:
    return next(filter(None, map(values.get, ("mlp_hidden_act", "hidden_act", "hidden_activation"))), None)


def mlp_activation(values: dict[str, Any]) -> str | None:
    """nk.linear's, for a dense gated MLP."""
    activation = _ACTIVATIONS.get((str(_activation_name(values) or "silu").lower(), True))
    return activation if activation in ACTIVATIONS else None


def experts_function(values: dict[str, Any], gated: bool) -> tuple[str, float | None, bool]:
    """nk.moe's activation and limit, and whether there are biases. Raises ValueError if it has no such activation."""
    is_gpt_oss, limit = values.get("model_type") == "gpt_oss", values.get("swiglu_limit") or None
    if (name := _activation_name(values)) is None and values.get("model_type") not in FAMILIES:
        raise ValueError("the config does not name the experts' activation")
    name = "swigluoai" if is_gpt_oss else str(name or ("silu" if gated else "relu2")).lower()
    alpha = values.get("swiglu_alpha")
    activation = _ACTIVATIONS.get((name, gated))
    if activation == "swiglu" and alpha == 1.702:
        activation = "swiglu_oai"
    if activation is None or alpha not in (None, 1.702):
        shifted = f" and an alpha of {alpha}" * bool(alpha)
        kind = "gated" if gated else "ungated"
        raise ValueError(f"{kind} experts with the activation {name}{shifted} are not supported")
    if limit is not None and type(limit) not in (int, float):
        raise ValueError(f"the config's swiglu_limit must be a number, not {str(limit)[:80]!r}")
    return activation, 7.0 if is_gpt_oss and limit is None else limit and float(limit), is_gpt_oss


FAMILIES: dict[str, Callable[[Config], Iterator[Group]]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"), _llama_or_qwen),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _qwen_hybrid),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), _deepseek),
    "deepseek_v4": _deepseek_v4,
    "nemotron_h": _nemotron_h,
    "gpt_oss": _gpt_oss,
}


def family_groups(values: dict[str, Any], tp: int) -> list[Group]:
    """For a config whose model_type is in FAMILIES."""
    c = Config(values)
    return [*FAMILIES[c.type](c), head_group(c, tp)]


def head_group(c: Config, tp: int) -> Group:
    vocab, tied = c.size("vocab_size"), field(c.values, "tie_word_embeddings", bool, False)
    # Engines pad the vocabulary to a multiple of 64; transformers does not.
    sizes = dict.fromkeys([vocab + -vocab % 64, *([vocab] if tp == 1 else [])])
    return Group("", tuple(Projection("lm_head", (Span(size),), c.hidden, by_default=not tied) for size in sizes))
