"""The options with which `prewarm` and `tune` are told their layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import typer

from nvrtc_kernels.checkpoints.presets import PRESETS
from nvrtc_kernels.jit.target import Target
from nvrtc_kernels.models.layers import Layer, Listing
from nvrtc_kernels.quant.formats import FORMAT_NAMES
from nvrtc_kernels.warmup.prewarm import Job, model_listing
from nvrtc_kernels.warmup.problems import Serving
from nvrtc_kernels.warmup.spec import read_spec

from .text import parse_shape, split_commas

Model = Annotated[
    str | None,
    typer.Option(metavar="NAME|PATH", help=f"A folder, config file, Hub id or preset ({', '.join(PRESETS)})."),
]
Shapes = Annotated[list[str] | None, typer.Option(metavar="NxK", help="One linear layer. Repeatable.")]
Specs = Annotated[list[str] | None, typer.Option(metavar="FILE|JSON", help="Recorded requests. Repeatable.")]
Ranks = Annotated[
    list[int] | None, typer.Option(metavar="RANKS", help="Tensor-parallel ranks. Repeatable. Default: 1.")
]
ExpertParallel = Annotated[bool, typer.Option("--expert-parallel", "--ep", help="Ranks hold whole experts.")]
Format = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help=f"{FORMAT_NAMES}, or a variant such as int4_g32_zp. Default: the model's own, or nvfp4."
    ),
]
InputFormat = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="fp8 also covers the kernels for FP8 activations. Default: only for FP8 weights on Hopper."
    ),
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="The activations' dtype: bf16 or fp16. Repeatable. "
        "Default: bf16, or fp16 on Turing; and fp16 too for a checkpoint in fp16.",
    ),
]
BatchInvariant = Annotated[bool, typer.Option("--batch-invariant", help="Also cover batch-invariant calls.")]
PageSizes = Annotated[
    list[int] | None,
    typer.Option(metavar="TOKENS", help="A paged KV cache's tokens per page. Repeatable. Default: any multiple of 16."),
]


@dataclass(frozen=True)
class Layers:
    model: str | None
    shape: list[str] | None
    spec: list[str] | None
    tp: list[int] | None
    expert_parallel: bool
    format: str | None
    input_format: str | None
    dtype: list[str] | None
    ops: list[str] | None
    batch_invariant: bool
    page_size: list[int] | None
    kv_dtype: list[str] | None

    def __post_init__(self) -> None:
        if (self.model is not None) + bool(self.shape) + bool(self.spec) != 1:
            raise ValueError("give one of --model, --shape and --spec")
        served = self.format, self.input_format, self.dtype, self.batch_invariant, self.page_size, self.kv_dtype
        if self.spec and any((*served, self.ops)):
            raise ValueError("a spec names its own ops, formats and options, so no other option may")
        if self.model is None and (self.tp or self.expert_parallel):
            raise ValueError("--tp and --expert-parallel cut a --model; with --shape, give the shard's own shape")
        if self.model is None and (self.page_size or self.kv_dtype):
            raise ValueError("--page-size and --kv-dtype describe the attention of a --model")
        if self.shape and (ops := split_commas(self.ops)) and {"linear", "mm_fp4", "fp4_quantize"}.isdisjoint(ops):
            raise ValueError(
                f"a --shape is a linear layer, so --ops {','.join(ops)} leaves nothing to build; give a --model"
            )

    def add_to(self, job: Job, targets: Callable[[], list[Target]]) -> Listing:
        """A spec has targets of its own, and no listing."""
        if self.spec:
            job.add_requests(request for each in self.spec for request in read_spec(each))
            return Listing()
        format, ops = self.format and self.format.lower(), split_commas(self.ops)
        if self.model is None:
            shapes = map(parse_shape, split_commas(self.shape))
            listing = Listing({Layer("linear", format or "nvfp4", *shape): set() for shape in shapes})
        else:
            listing = model_listing(self.model, self.tp or [], self.expert_parallel, format, ops)
        caches = self.page_size or [], split_commas(self.kv_dtype)
        inputs = self.input_format and self.input_format.lower()
        serving = Serving(split_commas(self.dtype), self.batch_invariant, *caches, inputs)
        job.add_listing(listing, targets(), serving, ops)
        return listing
