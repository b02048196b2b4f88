"""The bench verb."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any, TypeVar

import typer

from nvrtc_kernels.ops.gemm.plan import MAX_ROWS
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.mm_fp4.problem import MmFp4Problem
from nvrtc_kernels.ops.rowwise.plan import NormProblem
from nvrtc_kernels.quant.formats import dtype_name, get_format

from .text import AsJson, check_plot, parse_shape, print_json, print_table, split_commas

T = TypeVar("T")
_QWEN_SHAPES = ["34816x5120", "5120x17408", "248320x5120"]
_DEFAULT_ROWS = {"linear": "1,9,16", "moe": "1,16,256,4096", "attention": "1", "mm_fp4": "1,9,16"}
_DEFAULT_ROWS |= {"rms_norm": _DEFAULT_ROWS["moe"], "step": "1,16", "router": "1,16,64"}
_FLAGS = {
    "linear": ("--shape", "--format", "--input-format", "--rows", "--batch-invariant", "--interleaved", "--plot"),
    "moe": ("--case", "--format", "--input-format", "--rows", "--batch-invariant", "--interleaved"),
    "attention": ("--case",),
    "mm_fp4": ("--shape", "--rows", "--batch-invariant", "--interleaved"),
    "rms_norm": ("--width", "--rows"),
    "router": ("--case", "--rows"),
    "step": ("--case", "--format", "--rows"),
}
_TITLES = {
    "interleaved_us": "\nWith a torch kernel after each call, included",
    "host_us": "\nHost time of an eager call",
}
Labelled = tuple[dict[str, object], Any]  # a table row's first columns, and its cell


def bench(
    op: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="linear, moe, attention, mm_fp4, rms_norm, router, or step for a whole layer."
        ),
    ] = "linear",
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="For moe: nemotron-3-super, qwen3-30b-a3b or deepseek-v3. Default: the first two. "
            "For attention: prefill, long-prefill, decode, wide or corners. Default: all but wide. "
            "For router: qwen3-30b-a3b or deepseek-v3. Default: both. "
            "For step: llama-3.1-8b, the default, llama-3.1-70b or qwen3-4b.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NxK", help="A linear layer. Repeatable. Default: Qwen3.8-27B's NVFP4 layers."),
    ] = None,
    width: Annotated[
        list[int] | None, typer.Option(metavar="K", help="A norm's width. Repeatable. Default: 4096.")
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The weights' format, as for prewarm. Repeatable. Default: nvfp4."),
    ] = None,
    input_format: Annotated[
        str | None, typer.Option(metavar="NAME", help="fp8 packs the weights for FP8 activations.")
    ] = None,
    dtype: Annotated[str, typer.Option(metavar="NAME", help="The activations' dtype: bf16 or fp16.")] = "bf16",
    rows: Annotated[
        str | None,
        typer.Option(
            metavar="COUNTS",
            help="Numbers of rows or tokens, separated by commas. Default: 1,9,16; "
            "for moe and rms_norm 1,16,256,4096; for router 1,16,64; for step 1,16.",
        ),
    ] = None,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="Time our batch-invariant calls.")] = False,
    interleaved: Annotated[
        bool, typer.Option("--interleaved", help="Also time with a torch kernel between calls.")
    ] = False,
    host: Annotated[bool, typer.Option("--host", help="Also time the host's part of an eager call.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw speed against rows into this image. Needs matplotlib.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check and time an op, beside the read floor and the installed peers."""
    op = _pick("--op", [op], {name: name for name in _FLAGS})[0]
    given = {"--case": case, "--shape": shape, "--format": format, "--input-format": input_format, "--rows": rows}
    given_too = {"--width": width, "--plot": plot, "--batch-invariant": batch_invariant, "--interleaved": interleaved}
    for flag, value in (given | given_too).items():
        if value and flag not in _FLAGS[op]:
            raise ValueError(f"{flag} does not apply to --op {op}")
    counts = [int(n) if n.isdecimal() else 0 for n in split_commas([_DEFAULT_ROWS[op] if rows is None else rows])]
    if not counts or not all(1 <= count <= MAX_ROWS for count in counts):
        raise ValueError(f"--rows takes numbers from 1 to {MAX_ROWS}, such as 1,9,16, not {rows!r}")
    formats = [each.lower() for each in split_commas(format) or ["nvfp4"]]
    options = {"host": host, "interleaved": interleaved}
    fields = {"dtype": dtype_name(dtype), "batch_invariant": batch_invariant}
    fields |= {"input_format": input_format.lower()} if input_format else {}
    if op == "attention":
        pending = _attention(split_commas(case), dtype_name(dtype), host)
    elif op == "moe":
        pending = _moe(split_commas(case), formats, fields, counts, options)
    elif op == "rms_norm":
        pending = _rms_norm([NormProblem(k, dtype_name(dtype)) for k in width or [4096]], counts, host)
    elif op == "router":
        pending = _router(split_commas(case), dtype_name(dtype), counts)
    elif op == "step":
        pending = _step(split_commas(case), formats, dtype_name(dtype), counts)
    elif op == "mm_fp4":
        pending = _mm_fp4(split_commas(shape), dtype_name(dtype), batch_invariant, counts, options)
    else:
        pending = _linear(split_commas(shape), formats, fields, counts, options)
    check_plot(plot)
    from nvrtc_kernels.tools.bench.linear import gpu_name

    gpu, results = gpu_name(), list(pending)
    if as_json:
        print_json({"gpu": gpu, "cells": [asdict(cell) for _, cell in results]})
    else:
        for field, title in {"us": f"{gpu}, {dtype}: microseconds per call", **_TITLES}.items():
            if getattr(results[0][1], field, None):
                _print_times(title, [label for label, _ in results], [getattr(cell, field) for _, cell in results])
    if plot:
        from nvrtc_kernels.tools.bench.plot import draw

        draw([cell for _, cell in results], gpu, plot)


def _pick(flag: str, names: Sequence[str], known: Mapping[str, T]) -> list[T]:
    if unknown := [name for name in names if name.lower() not in known]:
        raise ValueError(f"{flag} takes {', '.join(known)}, not {unknown[0]!r}")
    return [known[name.lower()] for name in names or known]


# Each of these checks its arguments at once and measures lazily. They import torch, which most verbs do without.
def _linear(
    shapes: list[str], formats: list[str], fields: dict[str, Any], rows: list[int], options: dict[str, bool]
) -> Iterable[Labelled]:
    sizes = [parse_shape(text) for text in shapes or _QWEN_SHAPES]
    problems = [LinearProblem(*size, format, **fields) for format in formats for size in sizes]
    from nvrtc_kernels.tools.bench.linear import measure

    cells = (cell for problem in problems for cell in measure(problem, rows, **options))
    return (({"format": cell.format, "N x K": f"{cell.n} x {cell.k}", "M": cell.rows}, cell) for cell in cells)


def _mm_fp4(
    shapes: list[str], dtype: str, invariant: bool, rows: list[int], options: dict[str, bool]
) -> Iterable[Labelled]:
    problems = [MmFp4Problem(*parse_shape(text), dtype, invariant) for text in shapes or _QWEN_SHAPES]
    from nvrtc_kernels.tools.bench.mm_fp4 import measure

    cells = (cell for problem in problems for cell in measure(problem, rows, **options))
    return (({"N x K": f"{cell.n} x {cell.k}", "M": cell.rows}, cell) for cell in cells)


def _rms_norm(problems: list[NormProblem], rows: list[int], host: bool) -> Iterable[Labelled]:
    from nvrtc_kernels.tools.bench.rms_norm import measure

    return (({"K": cell.k, "M": cell.rows}, cell) for problem in problems for cell in measure(problem, rows, host))


def _router(models: list[str], dtype: str, rows: list[int]) -> Iterable[Labelled]:
    from nvrtc_kernels.tools.bench.router import MODELS, measure

    names = _pick("--case", models, {name: name for name in MODELS})
    return (({"router": cell.model, "M": cell.rows}, cell) for name in names for cell in measure(name, dtype, rows))


def _step(models: list[str], formats: list[str], dtype: str, rows: list[int]) -> Iterable[Labelled]:
    from nvrtc_kernels.tools.bench.step import MODELS, measure

    names = _pick("--case", models or list(MODELS)[:1], {name: name for name in MODELS})
    checked = [get_format(format).name for format in formats]
    cells = (cell for name in names for format in checked for cell in measure(name, format, dtype, rows))
    return (({"layer": f"{cell.model}, {cell.format}", "M": cell.rows}, cell) for cell in cells)


def _moe(
    models: list[str], formats: list[str], fields: dict[str, Any], rows: list[int], options: dict[str, bool]
) -> Iterable[Labelled]:
    from nvrtc_kernels.tools.bench.moe import MODELS, measure

    layers = [
        (replace(problem, up_format=format, down_format=format, **fields), top_k)
        for format in formats
        for problem, top_k in _pick("--case", models or list(MODELS)[:2], MODELS)
    ]
    cells = (cell for problem, top_k in layers for cell in measure(problem, top_k, rows, **options))
    return (
        ({"format": c.format, "experts": f"{c.top_k} of {c.experts}, {c.hidden} x {c.width}", "M": c.rows}, c)
        for c in cells
    )


def _attention(groups: list[str], dtype: str, host: bool) -> Iterable[Labelled]:
    from nvrtc_kernels.tools.bench.attention import measure
    from nvrtc_kernels.tools.bench.attention_cases import CASES

    usual = [name for name in CASES if name != "wide"]  # which Turing cannot run
    cases = [case for group in _pick("--case", groups or usual, CASES) for case in group]
    return (({"case": case.name}, measure(case, dtype, host=host)) for case in cases)


def _print_times(title: str, labels: list[dict[str, object]], times: list[dict[str, float]]) -> None:
    peers = list(dict.fromkeys(name for us in times for name in us if name != "ours"))
    rows = [
        [*label.values(), f"{us['ours']:.1f}"]
        + [f"{us[peer]:.1f} ({us[peer] / us['ours']:.2f}x)" if peer in us else "" for peer in peers]
        for label, us in zip(labels, times, strict=True)
    ]
    means = [f"{geometric_mean(us[peer] / us['ours'] for us in times if peer in us):.2f}x" for peer in peers]
    typer.echo(f"{title}. In brackets: our speed relative to theirs.")
    print_table([*labels[0], "ours", *peers], [*rows, ["geometric mean", *[""] * len(labels[0]), *means]])
