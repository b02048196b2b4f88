"""The verbs that show whether this machine works."""

from dataclasses import asdict
from typing import Annotated

import typer

from nvrtc_kernels.tools.doctor import diagnose
from nvrtc_kernels.tools.validation import run as validation
from nvrtc_kernels.tools.validation.report import Trial

from .text import AsJson, print_json, print_table


def demo(
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only compile, for this GPU. Default without a GPU: h100.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run layers of a ModelOpt checkpoint through nk.linear, then again in a second process."""
    from nvrtc_kernels.tools.demo.run import run_demo  # imports torch, which most verbs do without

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


def doctor(
    validate: Annotated[
        bool,
        typer.Option("--validate", help="Try the kernels that never ran on this kind of GPU, and store what passes."),
    ] = False,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time that --validate gives each kernel.")
    ] = validation.DEFAULT_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Report on the driver, NVRTC, the GPUs and the cache, with the fix for each problem."""
    trials = list(validation.validate(time_limit)) if validate else []
    findings = diagnose()
    failed = any(finding.status == "error" for finding in findings) or any(trial.fault for trial in trials)
    if as_json:
        report = {"ok": not failed, "findings": [asdict(finding) for finding in findings]}
        more = {"versions": validation.versions(), "trials": [asdict(trial) for trial in trials]} if validate else {}
        print_json(report | more)
    else:
        for finding in findings:
            typer.echo(f"{finding.status:8}{finding.check:9}{finding.detail}")
            if finding.fix:
                typer.echo(f"{'':17}fix: {finding.fix}")
        if validate:
            _print_trials(trials)
    raise typer.Exit(int(failed))


def _print_trials(trials: list[Trial]) -> None:
    if not trials:
        typer.echo("\nNothing to validate: no kernel for these GPUs is waiting for it.")
        return
    typer.echo("\nPlease send this report to the project's issue tracker, whatever its result.")
    typer.echo(", ".join(f"{name} {version}" for name, version in validation.versions().items()))
    for trial in trials:
        why_off = trial.fault or (trial.slower and f"passed, but {trial.slower}.")
        verdict = f"{why_off}\nIts calls keep the portable path." if why_off else "passed, and is now on."
        typer.echo(f"\n{trial.op} on {trial.gpu} ({trial.arch}, {trial.sms} SMs) {verdict}")
        rows = [
            (
                result.case,
                f"{result.error:.1e}",
                f"{result.tolerance:.1e}",
                *("" if us is None else f"{us:.1f}" for us in (result.native_us, result.portable_us)),
                result.fault or "ok",
            )
            for result in trial.results
        ]
        print_table(("case", "error", "limit", "us", "portable us", "result"), rows)
