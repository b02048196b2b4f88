"""The verbs and the exit status: 0 done, 1 failed, 2 bad usage."""

import functools
from collections.abc import Callable
from typing import Any

import typer

from nvrtc_kernels.errors import KernelError

from . import bench, cache, checks, prewarm

app = typer.Typer(
    help="Builds, inspects and measures nvrtc_kernels' GPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _with_exit_status(verb: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(verb)
    def run(**options: Any) -> None:
        try:
            verb(**options)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except (KernelError, OSError, ValueError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(2 if isinstance(error, ValueError) else 1) from error

    return run


_VERBS: dict[str, Callable[..., None]] = {
    "demo": checks.demo,
    "doctor": checks.doctor,
    "bench": bench.bench,
    "prewarm": prewarm.prewarm,
    "list": cache.list_entries,
    "show": cache.show,
    "verify": cache.verify,
    "prune": cache.prune,
    "clear": cache.clear,
    "export": cache.export_bundle,
    "import": cache.import_bundle,
}
for _name, _verb in _VERBS.items():
    app.command(_name)(_with_exit_status(_verb))
