"""The prewarm verb."""

from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from nvrtc_kernels.jit import settings
from nvrtc_kernels.jit.target import GPUS
from nvrtc_kernels.warmup.prewarm import Job, PrewarmReport, choose_targets, read_tables

from . import layers
from .text import AsJson, print_json, print_table, progress_bar, split_commas

_UNTESTED = "Only Hopper's kernels have run on their own hardware."


def prewarm(
    model: layers.Model = None,
    shape: layers.Shapes = None,
    spec: layers.Specs = None,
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
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A table from `tune`, to build for and to put in the cache. Repeatable."),
    ] = None,
    tp: layers.Ranks = None,
    expert_parallel: layers.ExpertParallel = False,
    format: layers.Format = None,
    input_format: layers.InputFormat = None,
    dtype: layers.Dtypes = None,
    ops: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Some of linear,moe,attention,rms_norm,gated_activation,rotary,router,mm_fp4. "
            "Default: all, but mm_fp4 only for SM120 and SM121, and rms_norm only for the hidden size.",
        ),
    ] = None,
    batch_invariant: layers.BatchInvariant = False,
    page_size: layers.PageSizes = None,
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
    served = format, input_format, dtype, ops, batch_invariant, page_size, kv_dtype
    asked = layers.Layers(model, shape, spec, tp, expert_parallel, *served)
    if spec and (gpu or arch or sms):
        raise ValueError("a spec names its own GPU, so it takes no --gpu, --arch or --sms")
    job = Job(given := read_tables(table or ()))
    asked.add_to(job, partial(choose_targets, split_commas(gpu), split_commas(arch), sms or [], given))
    with progress_bar("Compiling", "Compiled {} of {} kernels") as progress:
        report = job.run(force=force, dry_run=dry_run, progress=progress)
    print_json(asdict(report)) if as_json else _print_report(report, dry_run)
    for skipped in report.skipped:
        typer.echo(f"error: no kernel for {', '.join(skipped['layers'])}: {skipped['reason']}", err=True)
    raise typer.Exit(int(bool(report.skipped)))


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
