"""The prewarm verb."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from nvrtc_kernels.checkpoints.presets import PRESETS
from nvrtc_kernels.jit import settings
from nvrtc_kernels.jit.target import GPUS
from nvrtc_kernels.models.layers import Layer, Listing
from nvrtc_kernels.quant.formats import FORMAT_NAMES
from nvrtc_kernels.warmup.prewarm import Job, PrewarmReport, choose_targets, model_listing
from nvrtc_kernels.warmup.problems import Serving
from nvrtc_kernels.warmup.spec import read_spec

from .text import AsJson, parse_shape, print_json, print_table, split_commas

_UNTESTED = "Only Hopper's kernels have run on their own hardware."


def prewarm(
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|PATH", help=f"A folder, config file, Hub id or preset ({', '.join(PRESETS)})."),
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="NxK", help="One linear layer. Repeatable.")] = None,
    spec: Annotated[list[str] | None, typer.Option(metavar="FILE|JSON", help="Recorded requests. Repeatable.")] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{', '.join(GPUS)}. Repeatable. Default: this machine's. {_UNTESTED}"),
    ] = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="SM", help="Every known GPU of an architecture, such as sm_86. Repeatable."),
    ] = None,
    sms: Annotated[
        list[int] | None, typer.Option(metavar="COUNT", help="A further SM count for --arch. Repeatable.")
    ] = None,
    tp: Annotated[
        list[int] | None, typer.Option(metavar="RANKS", help="Tensor-parallel ranks. Repeatable. Default: 1.")
    ] = None,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", "--ep", help="Ranks hold whole experts.")
    ] = False,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"{FORMAT_NAMES}, or a variant such as int4_g32_zp. Default: the model's own, or nvfp4.",
        ),
    ] = None,
    input_format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="fp8 also builds the kernels for FP8 activations. Default: only for FP8 weights on Hopper.",
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The activations' dtype: bf16 or fp16. Repeatable. "
            "Default: bf16, or fp16 on Turing; and fp16 too for a checkpoint in fp16.",
        ),
    ] = None,
    ops: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Some of linear,moe,attention,mm_fp4. Default: all, but mm_fp4 only for SM120 and SM121.",
        ),
    ] = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Also build the kernels of batch-invariant calls.")
    ] = False,
    page_size: Annotated[
        list[int] | None,
        typer.Option(
            metavar="TOKENS", help="A paged KV cache's tokens per page. Repeatable. Default: any multiple of 16."
        ),
    ] = None,
    kv_dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A paged KV cache's dtype: bf16, fp16 or fp8. Repeatable. Default: 16 bits and fp8.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Build again what is cached.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the layers and build nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build kernels ahead of serving. Needs no GPU."""
    if (model is not None) + bool(shape) + bool(spec) != 1:
        raise ValueError("give one of --model, --shape and --spec")
    if spec and any((gpu, arch, sms, format, input_format, dtype, ops, batch_invariant, page_size, kv_dtype)):
        raise ValueError("a spec names its own GPU, format and options, so it takes only --force, --dry-run and --json")
    if model is None and (tp or expert_parallel):
        raise ValueError("--tp and --expert-parallel cut a --model; with --shape, give the shard's own shape")
    if model is None and (page_size or kv_dtype):
        raise ValueError("--page-size and --kv-dtype describe the attention of a --model")
    if shape and split_commas(ops) and {"linear", "mm_fp4", "fp4_quantize"}.isdisjoint(split_commas(ops)):
        raise ValueError(
            f"a --shape is a linear layer, so --ops {','.join(ops or ())} leaves nothing to build; give a --model"
        )
    job = Job()
    if spec:
        job.add_requests(request for each in spec for request in read_spec(each))
    else:
        format = format and format.lower()
        if model is None:
            listing = Listing(
                {Layer("linear", format or "nvfp4", *parse_shape(text)): set() for text in split_commas(shape)}
            )
        else:
            listing = model_listing(model, tp or [], expert_parallel, format, split_commas(ops))
        targets = choose_targets(split_commas(gpu), split_commas(arch), sms or [])
        inputs = input_format and input_format.lower()
        serving = Serving(split_commas(dtype), batch_invariant, page_size or [], split_commas(kv_dtype), inputs)
        job.add_listing(listing, targets, serving, split_commas(ops))

    with _progress() as progress:
        report = job.run(force=force, dry_run=dry_run, progress=progress)
    print_json(asdict(report)) if as_json else _print_report(report, dry_run)
    for skipped in report.skipped:
        typer.echo(f"error: no kernel for {', '.join(skipped['layers'])}: {skipped['reason']}", err=True)
    raise typer.Exit(int(bool(report.skipped)))


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar in a terminal. Anywhere else, as in an image build, a line for each tenth of the work."""

    def line(done: int, total: int) -> None:
        if 10 * done // total > 10 * (done - 1) // total:
            typer.echo(f"Compiled {done} of {total} kernels", err=True)

    if not (console := Console(stderr=True)).is_terminal:
        yield line
        return
    with Progress(
        "Compiling", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=console, transient=True
    ) as bar:
        task = bar.add_task("", visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def _sizes(shape: dict[str, Any]) -> str:
    if "heads" in shape:
        pages = f"pages of {shape['page_size']}" if shape["page_size"] else "no pages"
        return "{heads}/{kv_heads} heads of {head_dim}/{value_dim}, ".format(**shape) + pages
    if "width" in shape:
        return "{experts} experts of {hidden} x {width}".format(**shape)
    if "n" in shape:
        return f"{shape['n']} x {shape['k']}" + (f", {shape['experts']} experts" if shape.get("experts") else "")
    return str(shape.get("name") or shape.get("k") or shape["value_dim"])


def _kind(shape: dict[str, Any]) -> str:
    return ", ".join(shape["layers"]) if shape["op"] == "attention" else "{op} in {format}".format(**shape)


def _print_report(report: PrewarmReport, dry_run: bool) -> None:
    rows = [
        (
            s["op"],
            s.get("format") or s.get("up_format", ""),
            _sizes(s),
            *(", ".join(map(str, s.get(key, ()))) for key in ("tp", "gpus", "layers")),
        )
        for s in report.shapes
    ]
    print_table(("op", "format", "shape", "tp", "GPUs", "layers"), rows)
    answers = ((_kind(s), *each) for s in report.shapes for each in s.get("plugins", {}).items())
    for kind, gpu, answer in dict.fromkeys(answers):
        typer.echo(f"In vLLM and SGLang on {gpu}, {kind}: {answer}")
    for note in report.notes:
        typer.echo(f"note: {note}")
    built = f"{report.kernels - report.cached} to compile" if dry_run else f"{report.compiled} compiled"
    typer.echo(f"{report.kernels} kernels: {built}, {report.cached} cached, in {settings.cache_dir()}")
