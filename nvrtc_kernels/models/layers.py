"""A model's quantised layers and attention, with the shapes in which an engine runs them."""

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any

from ..checkpoints.algorithms import Algorithm
from ..checkpoints.headers import STACK, Found, read_headers
from ..checkpoints.names import Rules, canonical
from ..checkpoints.schemes import Scheme, has_fp8_kv_cache, read_scheme, uniform_scheme
from ..checkpoints.sources import Source
from ..errors import UnsupportedError
from ..quant.formats import FORMATS, Format, check_shape, get_format, refined
from .attention import Attention, attention_layers, has_attention
from .families import FAMILIES, experts_function, family_groups, mlp_activation
from .projections import Group, Projection
from .usual_names import header_groups

if TYPE_CHECKING:  # it imports torch
    from .meta_device import MetaModel

MAX_EXPERTS_IN_ALL = 2**18  # a config may give each one its own format, so each is looked up
NORM_WIDTHS = ("hidden_size", "head_dim", "global_head_dim", "q_lora_rank", "kv_lora_rank")  # keys of a config
_GATED = ("gate_up_proj", "w13")


@dataclass(frozen=True)
class Layer:
    op: str
    format: str
    n: int
    k: int
    experts: int = 0  # on one rank


@dataclass(frozen=True)
class Experts:
    """The two stacks of one nk.moe call, on one rank."""

    experts: int
    hidden: int
    width: int
    up_format: str
    down_format: str
    activation: str
    limit: float | None = None
    has_bias: bool = False


@dataclass
class Listing:
    """Every quantised layer is in `layers` or in `skipped`. Names have * for each number."""

    layers: dict[Layer, set[str]] = field(default_factory=dict)
    skipped: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # by op and reason
    algorithms: dict[Layer, dict[Algorithm, None]] = field(default_factory=dict)  # that each shape's layers have
    experts: dict[Experts, Layer] = field(default_factory=dict)  # the layers of the op "moe", paired; with the first
    attention: dict[Attention, set[str]] = field(default_factory=dict)
    norms: dict[str, object] = field(default_factory=dict)  # each one's width, unchecked, by its key in the config
    gated: set[Layer] = field(default_factory=set)  # those of `layers` that are an MLP's gate and up
    activation: str | None = None  # of those, if an epilogue has it
    routers: set[int] = field(default_factory=set)  # the experts that each chooses from
    fp8_kv: bool = False  # whether the checkpoint was made for an FP8 KV cache
    fp16: bool = False  # whether its own dtype is that
    top_k: object = None  # the config's num_experts_per_tok, unchecked
    notes: list[str] = field(default_factory=list)  # about experts
    unread: list[str] = field(default_factory=list)  # why some files of weights gave no layers
    tps: dict[Layer | Attention, list[int]] = field(default_factory=dict)  # the numbers of ranks that give each shape

    def note_tp(self, layer: Layer | Attention, tp: int) -> None:
        self.tps[layer] = sorted({*self.tps.get(layer, ()), tp})

    def skip(self, names: Iterable[str], reason: str, op: str = "linear") -> None:
        for name in names:
            self.skipped.setdefault((op, reason), set()).add(_without_numbers(name))


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def list_layers(
    source: Source, tps: Iterable[int], expert_parallel: bool = False, format: str | None = None
) -> Listing:
    """`format` stands in for the model's own quantisation: every ordinary linear layer gets it."""
    config, listing = source.text_config, Listing()
    model_type = config.get("model_type")
    known = isinstance(model_type, str) and model_type.lower() in FAMILIES
    scheme = uniform_scheme(get_format(format).name) if format else read_scheme(source)
    in_files, faults = read_headers(source.folder, scheme) if source.folder and not format else ({}, [])
    if faults and not (known and scheme):
        raise ValueError(faults[0])
    # A clone without its weights has only pointer files. The configs give most layers all the same.
    listing.unread = [f"{fault}; any layer that only this file gives is left out" for fault in faults[:3]]
    stacks = [name for name in in_files if STACK.fullmatch(name)]  # only a config tells which way they lie
    meta = None if known or (in_files and not (stacks and _is_described(config))) else _meta_model(config)
    if (known or meta) and scheme:
        in_files = {name: found for name, found in in_files.items() if name not in stacks}
    config = meta.values if meta else config
    for tp in tps:
        lister = _Lister(listing, tp, expert_parallel, in_files)
        if (known or meta) and scheme:
            groups = list(meta.groups(tp)) if meta else [(group, True) for group in family_groups(config, tp)]
            if (experts := sum(group.experts for group, _ in groups) // 2) > MAX_EXPERTS_IN_ALL:
                raise ValueError(f"the model's layers have {experts} experts in all; the limit is {MAX_EXPERTS_IN_ALL}")
            for group, cut_is_known in groups:
                lister.add(group, scheme, cut_is_known)
        unseen = {
            name: _as_declared(name, found, scheme) for name, found in in_files.items() if name not in lister.seen
        }
        _add_from_headers(lister, unseen, source, scheme)
        lister.pair_experts(config)
    listing.activation = mlp_activation(config)
    if (known or meta) and scheme:
        covered = {name.rsplit(".", depth)[0] for name in in_files for depth in range(3)}
        unknown = [name for name in scheme.listed.unused() if canonical(name) not in covered]
        listing.skip(unknown, f"no such layer is known in a {model_type} model; give a folder with its weights")
        is_qwen = str(source.config.get("model_type")).lower().startswith("qwen")
        towers = ["model.visual"] if is_qwen else ["vision_tower", "model.vision_tower"]
        is_quantised = all(scheme.format_of(f"{tower}.blocks.0.attn.qkv") for tower in towers)
        # A scheme inside text_config is the language model's alone.
        is_quantised &= "quantization_config" in source.config or "quantization_config" not in config
        if "vision_config" in config and is_quantised and not (format or in_files):
            listing.skip([f"{towers[0]}.*"], "only the weights give the vision tower's shapes; give their folder")
    if not listing.layers and not listing.skipped:
        doubt = f", and {source.doubt}" if source.doubt else ""
        raise UnsupportedError(
            f"the model's config names no quantised layer{doubt}; to plan for a quantised copy, give --format, "
            "or for its attention alone, --ops attention"
        )
    return listing


def _is_described(config: dict[str, Any]) -> bool:
    if not importlib.util.find_spec("transformers"):
        return False
    from .meta_device import knows

    return knows(config.get("model_type"))


def _meta_model(config: dict[str, Any]) -> "MetaModel":
    if _is_described(config):
        from .meta_device import MetaModel

        return MetaModel(config)
    is_installed = importlib.util.find_spec("transformers")
    cause = "transformers does not know it" if is_installed else "transformers is not installed"
    raise UnsupportedError(
        f"model_type {config.get('model_type')!r} is not built in, {cause}, and no safetensors file beside the config "
        "has quantised layers; give the quantised checkpoint's folder, or each shape with --shape"
    )


def add_attention(listing: Listing, source: Source, tps: Iterable[int]) -> None:
    listing.fp8_kv = has_fp8_kv_cache(source)
    if not has_attention(config := source.text_config):
        listing.skip(["attention"], "the config gives no num_attention_heads", "attention")
        return
    for tp in tps:
        try:
            for name, layer in attention_layers(config, tp):
                listing.attention.setdefault(layer, set()).add(name)
                listing.note_tp(layer, tp)
        except ValueError as error:
            listing.skip(["attention"], str(error), "attention")


def _as_declared(name: str, found: Found, scheme: Scheme | None) -> Found:
    """Only the config tells a weight of one FP8 block from one with a scale per tensor."""
    format = scheme.format_of(name) if scheme and found.format == "fp8" else None
    return replace(found, format=format) if format and found.agrees(format, found.n, found.k) else found


def _add_from_headers(lister: "_Lister", found: dict[str, Found], source: Source, declared: Scheme | None) -> None:
    def algorithm(name: str, format: str) -> Algorithm:
        return replace((declared and declared.algorithm_of(name)) or Algorithm(format), format=format)

    scheme = Scheme(None, Rules({name: algorithm(name, layer.format) for name, layer in found.items()}), Rules({}))
    for group, cut_is_known in header_groups(found, source.text_config):
        lister.add(group, scheme, cut_is_known)


class _Lister:
    """Adds groups to a listing for one size of tensor parallelism."""

    def __init__(self, listing: Listing, tp: int, expert_parallel: bool, in_files: dict[str, Found]) -> None:
        self.listing, self.tp, self.expert_parallel, self.in_files = listing, tp, expert_parallel, in_files
        self.seen: set[str] = set()  # the layers of `in_files` that were added just as they are stored
        # By module: its experts' up layers and down layers, each with whether it is gated.
        self.stacks: dict[str, tuple[dict[Layer, bool], dict[Layer, bool]]] = {}

    def add(self, group: Group, scheme: Scheme, cut_is_known: bool) -> None:
        combinations: dict[tuple[Algorithm | None, ...], None] = {}
        for prefix in [f"{expert}." for expert in range(group.experts)] or [""]:
            names = [group.path(prefix + part.name) for part in group.parts]
            found = tuple(
                scheme.algorithm_of(name, by_default=part.by_default)
                for name, part in zip(names, group.parts, strict=True)
            )
            for name, part, each in zip(names, group.parts, found, strict=True):
                if each and name in self.in_files and self.in_files[name].agrees(each.format, *part.shape(1)):
                    self.seen.add(name)
            combinations[found] = None
        for found in combinations:
            if any(found) and self.tp > 1 and not cut_is_known:
                reason = "how an engine cuts it is unknown; give its shard with --shape"
                self.listing.skip([group.path(group.parts[0].name)], reason)
                continue
            fuses = bool(group.fused) and len({each and each.format for each in found}) == 1
            if fuses and found[0]:
                self._add_layer(group, group.fused, group.parts, found[0])
            for part, each in zip(group.parts, found, strict=True):
                if each and not (fuses and group.experts):  # experts only ever run fused
                    self._add_layer(group, part.name, (part,), each)

    def _add_layer(self, group: Group, leaf: str, parts: tuple[Projection, ...], algorithm: Algorithm) -> None:
        name, op = _without_numbers(group.path(leaf)), "moe" if group.experts else "linear"
        if (format := algorithm.format) not in FORMATS:
            self.listing.skip([name], f"{format} is not supported", op)
            return
        by_expert = bool(group.experts) and self.expert_parallel
        try:
            n, k, shard_format = _shard(parts, 1 if by_expert else self.tp, FORMATS[format])
            if by_expert and group.experts % self.tp:
                raise ValueError(f"its {group.experts} experts do not divide among {self.tp} ranks")
            check_shape(n, k, shard_format)
        except ValueError as error:
            self.listing.skip([name], f"at tp={self.tp}, {error}", op)
            return
        layer = Layer(op, shard_format.name, n, k, group.experts // (self.tp if by_expert else 1))
        self.listing.layers.setdefault(layer, set()).add(name)
        self.listing.algorithms.setdefault(layer, {})[algorithm] = None
        self.listing.note_tp(layer, self.tp)
        if leaf.rpartition(".")[2] in _GATED and not group.experts:
            self.listing.gated.add(layer)
        if group.experts:
            self.listing.routers.add(group.experts)
            ups, downs = self.stacks.setdefault(group.module, ({}, {}))
            (ups if isinstance(parts[0].k, int) else downs)[layer] = len(parts) == 2

    def pair_experts(self, config: dict[str, Any]) -> None:
        for module, (ups, downs) in self.stacks.items():
            pairs = [(up, down) for up, down in product(ups, downs) if (up.k, up.n) == (down.n, down.k * (1 + ups[up]))]
            try:
                for up, down in pairs:
                    function = experts_function(config, ups[up])
                    self.listing.experts[Experts(up.experts, up.k, down.k, up.format, down.format, *function)] = up
                if not pairs:
                    self.listing.notes.append(f"{_without_numbers(module)}: nk.moe needs both its layers quantised")
            except ValueError as error:
                self.listing.skip([module], str(error), "moe")


def _shard(parts: tuple[Projection, ...], tp: int, format: Format) -> tuple[int, int, Format]:
    """A rank's N, K and format, as cut_shard and fuse_shards give them."""
    shapes = [part.shape(tp) for part in parts]
    cuts = [
        [shape[axis] for part, shape in zip(parts, shapes, strict=True) if shape[axis] != part.shape(1)[axis]]
        for axis in range(2)
    ]
    n, k, fine = sum(n for n, _ in shapes), shapes[0][1], format
    if format.has_block_scales:
        fine = refined(format, cuts[0] + [n for n, _ in shapes[:-1]], cuts[1])
        # Where one block spans the shard, pack_weight cannot tell it from a larger one.
        format = refined(format, *([side] * (side < size) for side, size in zip(fine.block, (n, k), strict=True)))
    for axis, sizes, block in zip("NK", cuts, fine.block, strict=True):
        if bad := [size for size in sizes if block and size % block]:
            name = format.family if format.has_block_scales else format.name
            raise ValueError(f"{axis} = {bad[0]} cuts a {name} scale block of {block}")
    return n, k, get_format(format.name, k)
