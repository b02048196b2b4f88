"""The verbs and the exit status: 0 done, 1 failed, 2 bad usage, 130 interrupted."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from nvrtc_kernels import __version__
from nvrtc_kernels.errors import KernelError

from . import bench, cache, checks, prewarm, tune
from .text import print_json


class _Verbs(TyperGroup):
    def invoke(self, context: Any) -> Any:
        """With --json, a command line that cannot be parsed gets a JSON answer too."""
        as_json = "--json" in context.args
        try:
            return super().invoke(context)
        except Exception as error:  # typer does not export the class of its usage errors
            if as_json and hasattr(error, "format_message"):
                print_json({"error": error.format_message()})
            raise


app = typer.Typer(
    cls=_Verbs,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"nvrtc-kernels {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Builds, inspects and measures nvrtc_kernels' GPU kernels."""


@contextlib.contextmanager
def _second_interrupt_kills() -> Iterator[None]:
    """The first Ctrl-C waits for the kernels that are being compiled. Another one just ends the process."""

    def interrupt(*_: object) -> None:
        # Not SIG_DFL: a compile that is running puts back the handler that it found.
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _with_exit_status(verb: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(verb)
    def run(**options: Any) -> None:
        try:
            with _second_interrupt_kills():
                return verb(**options)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            cause, status = "interrupted", 128 + signal.SIGINT
        except (KernelError, OSError, ValueError) as error:
            cause, status = str(error), 2 if isinstance(error, ValueError) else 1
        if options["as_json"]:
            print_json({"error": cause})
        typer.echo(f"error: {cause}", err=True)
        raise typer.Exit(status)

    return run


_VERBS: dict[str, Callable[..., None]] = {
    "demo": checks.demo,
    "doctor": checks.doctor,
    "bench": bench.bench,
    "prewarm": prewarm.prewarm,
    "tune": tune.tune,
    "list": cache.list_entries,
    "show": cache.show,
    "verify": cache.verify,
    "prune": cache.prune,
    "clear": cache.clear,
    "export": cache.export_bundle,
    "import": cache.import_bundle,
}
for _name, _verb in _VERBS.items():
    app.command(_name, short_help=(_verb.__doc__ or "").partition("\n")[0])(_with_exit_status(_verb))
