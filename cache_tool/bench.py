"""The bench verb."""

import importlib.util
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated

import typer

from nvrtc_kernels.errors import KernelError
from nvrtc_kernels.ops.linear.plan import MAX_ROWS
from nvrtc_kernels.ops.linear.problem import LinearProblem
from nvrtc_kernels.quant.formats import dtype_name

from .text import AsJson, parse_shape, print_json, print_table, split_commas

if TYPE_CHECKING:
    from nvrtc_kernels.bench.linear import Cell

_QWEN_SHAPES = ["34816x5120", "5120x17408", "248320x5120"]


def bench(
    shape: Annotated[list[str] | None, typer.Option(metavar="NxK", help="Default: Qwen3.8-27B's NVFP4 layers.")] = None,
    format: Annotated[list[str] | None, typer.Option(help="Default: nvfp4.")] = None,
    dtype: Annotated[str, typer.Option(help="bf16 or fp16.")] = "bf16",
    rows: Annotated[str, typer.Option(help="Values of M, separated by commas.")] = "1,9,16",
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="Time our batch-invariant calls.")] = False,
    interleaved: Annotated[
        bool, typer.Option("--interleaved", help="Also time with a torch kernel between calls.")
    ] = False,
    host: Annotated[bool, typer.Option("--host", help="Also time the host's part of an eager call.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw speed against M into this image. Needs matplotlib.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time nk.linear beside the read floor, cuBLAS and, if it is installed, Humming. Checks each result."""
    counts = [int(count) if count.isdecimal() else 0 for count in split_commas([rows])]
    if not counts or not all(1 <= count <= MAX_ROWS for count in counts):
        raise ValueError(f"--rows takes numbers from 1 to {MAX_ROWS}, such as 1,9,16, not {rows!r}")
    problems = [
        LinearProblem(*parse_shape(text), each.lower(), dtype_name(dtype), batch_invariant)
        for each in split_commas(format) or ["nvfp4"]
        for text in split_commas(shape) or _QWEN_SHAPES
    ]
    if plot and not importlib.util.find_spec("matplotlib"):
        raise KernelError("--plot needs matplotlib: pip install matplotlib")
    from nvrtc_kernels.bench.linear import gpu_name, measure  # imports torch, which most verbs do without

    gpu = gpu_name()
    cells = [cell for problem in problems for cell in measure(problem, counts, interleaved=interleaved, host=host)]
    if as_json:
        print_json({"gpu": gpu, "cells": [asdict(cell) for cell in cells]})
    else:
        _print_times(f"{gpu}, {dtype}: microseconds per call", cells, [cell.us for cell in cells])
        if interleaved:
            _print_times(
                "\nWith a torch kernel after each call, included", cells, [cell.interleaved_us for cell in cells]
            )
        if host:
            _print_times("\nHost time of an eager call", cells, [cell.host_us for cell in cells])
    if plot:
        from nvrtc_kernels.bench.plot import draw

        draw(cells, gpu, plot)


def _print_times(title: str, cells: "list[Cell]", times: list[dict[str, float]]) -> None:
    peers = list(dict.fromkeys(name for us in times for name in us if name != "ours"))
    rows = [
        [cell.format, f"{cell.n} x {cell.k}", cell.rows, f"{us['ours']:.1f}"]
        + [f"{us[peer]:.1f} ({us[peer] / us['ours']:.2f}x)" if peer in us else "" for peer in peers]
        for cell, us in zip(cells, times, strict=True)
    ]
    means = [f"{geometric_mean(us[peer] / us['ours'] for us in times if peer in us):.2f}x" for peer in peers]
    typer.echo(f"{title}. In brackets: our speed relative to theirs.")
    print_table(["format", "N x K", "M", "ours", *peers], [*rows, ["", "geometric mean", "", "", *means]])
