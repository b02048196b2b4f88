"""The tune verb."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from nvrtc_kernels.ops.moe.plan import MAX_TOP_K
from nvrtc_kernels.ops.moe.rule import FEW_ROUTES
from nvrtc_kernels.ops.registry import OPS
from nvrtc_kernels.tools.tuning import run
from nvrtc_kernels.warmup.prewarm import Job

from . import layers
from .text import AsJson, check_plot, parse_duration, print_json, print_table, progress_bar, split_commas

_TUNED = [name for name, op in OPS.items() if op.space]


def tune(
    model: layers.Model = None,
    shape: layers.Shapes = None,
    spec: layers.Specs = None,
    tp: layers.Ranks = None,
    expert_parallel: layers.ExpertParallel = False,
    format: layers.Format = None,
    input_format: layers.InputFormat = None,
    dtype: layers.Dtypes = None,
    ops: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help=f"Some of {','.join(_TUNED)}. Default: all.")
    ] = None,
    batch_invariant: layers.BatchInvariant = False,
    page_size: layers.PageSizes = None,
    kv_dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A paged KV cache's dtype: bf16, fp16 or fp8. Repeatable. Default: the checkpoint's."
        ),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(metavar="COUNT", help=f"The experts of one token. Default: the config's, or {FEW_ROUTES}."),
    ] = None,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="Stop after this long, such as 90s or 1h. The next run resumes.")
    ] = "15min",
    force: Annotated[bool, typer.Option("--force", help="Tune again what the table already has.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the times into this image. Needs matplotlib.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time a model's candidate kernels on this GPU, and store the fastest.

    Of all GPUs, this verb has run only on Hopper.
    """
    served = format, input_format, dtype, ops, batch_invariant, page_size, kv_dtype or (["auto"] if model else None)
    asked, seconds = layers.Layers(model, shape, spec, tp, expert_parallel, *served), parse_duration(budget)
    if unknown := [op for op in split_commas(ops) if op not in _TUNED]:
        raise ValueError(f"--ops takes {', '.join(_TUNED)}, not {unknown[0]!r}")
    check_plot(plot)
    listing = asked.add_to(job := Job(), lambda: [run.this_gpu()])
    in_config = listing.top_k if listing.experts else None
    chosen = (in_config or FEW_ROUTES) if top_k is None else top_k
    if type(chosen) is not int or not 1 <= chosen <= MAX_TOP_K:
        raise ValueError(f"a token has from 1 to {MAX_TOP_K} experts, not {chosen!r:.80}; give --top-k")
    # Only a spec can tell that a server asks for FA3's softmax, which the plugins and the loader never do.
    requests = [each for each in job.requests if spec or getattr(each.problem, "ver", None) != 3]
    if not (spaces := run.spaces_of(requests, run.this_gpu())):
        raise ValueError(f"there is nothing to tune: none of these layers is one of {', '.join(_TUNED)}")
    with progress_bar("Tuning", "Tuned {} of {} layers") as progress:
        report = run.tune(spaces, seconds, chosen, force, progress)
    report.notes += job.report.notes
    report.notes += [f"no kernel for {', '.join(each['layers'])}: {each['reason']}" for each in job.report.skipped]
    print_json(asdict(report)) if as_json else _print_report(report)
    if plot and any(layer.timings for layer in report.layers):
        from nvrtc_kernels.tools.tuning.plot import draw

        draw(report, plot)
    for layer in (failed := [layer for layer in report.layers if layer.fault]):
        typer.echo(f"error: {layer.layer} was not tuned: {layer.fault}", err=True)
    raise typer.Exit(int(bool(failed)))


def _print_report(report: run.Report) -> None:
    typer.echo(f"{report.gpu}: microseconds per call, for the last call of each band")
    rows = [
        (layer.layer, t.band, t.call, *(f"{us:.1f}" for us in (t.rule_us, t.tuned_us, t.floor_us)), f"{gain:.2f}x")
        for layer in report.layers
        for t in {timing.band: timing for timing in layer.timings}.values()
        for gain in [t.rule_us / t.tuned_us]
    ]
    print_table(("layer", "band", "call", "rule", "tuned", "read floor", "gain"), rows)
    for layer in report.layers:
        for candidate, fault in layer.dropped.items():
            typer.echo(f"dropped for {layer.layer}: {candidate} {fault}")
    for note in report.notes:
        typer.echo(f"note: {note}")
    states = Counter(layer.state for layer in report.layers)
    typer.echo(f"{len(report.layers)} layers: {states['tuned']} tuned, {states['kept']} kept, in {report.table}")
    if states["left"]:
        typer.echo(f"The time budget ran out with {states['left']} layers left. To go on, tune again without --force.")
