"""The verbs that show whether this machine works."""

from dataclasses import asdict
from typing import Annotated

import typer

from nvrtc_kernels.doctor import diagnose

from .text import AsJson, print_json, print_table


def demo(
    gpu: Annotated[str | None, typer.Option(help="Only compile, for this GPU. Default without a GPU: h100.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run layers of a ModelOpt checkpoint through nk.linear, then again in a second process."""
    from nvrtc_kernels.demo.run import run_demo  # imports torch, which most verbs do without

    report = run_demo(gpu)
    if as_json:
        print_json(report)
        return
    first, second = report["first"], report["second"]
    typer.echo(f"Layers of a tiny ModelOpt checkpoint, for {report['gpu']} ({first['arch']})\n")
    rows = [
        (
            a["layer"],
            a["format"],
            f"{a['n']} x {a['k']}",
            a["rows"],
            f"{a['error']:.1e}",
            *(f"{r['seconds']:.3f} s" for r in (a, b)),
        )
        for a, b in zip(first["results"], second["results"], strict=True)
    ]
    print_table(("layer", "format", "N x K", "rows", "error against fp64", "first process", "second process"), rows)
    typer.echo(f"\nCache: {report['cache']}")
    for name, run in (("First", first), ("Second", second)):
        typer.echo(f"{name} process: {run['compiles']} kernels compiled, {run['disk_hits']} cache hits")
    if report["kernels_ran"]:
        typer.echo("The kernels ran on the GPU, and every result is right to its rounding.")
    else:
        typer.echo(
            "No kernel ran: no GPU was used. The results above are the CPU reference's, right to their rounding."
        )


def doctor(as_json: AsJson = False) -> None:
    """Report on the driver, NVRTC, the GPUs and the cache, with the fix for each problem."""
    findings = diagnose()
    failed = any(finding.status == "error" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            typer.echo(f"{finding.status:8}{finding.check:9}{finding.detail}")
            if finding.fix:
                typer.echo(f"{'':17}fix: {finding.fix}")
    raise typer.Exit(int(failed))
