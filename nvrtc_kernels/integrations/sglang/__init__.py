"""The SGLang plugin. SGLang imports this module and calls register() in each of its processes."""

from ..engines.switches import enabled_parts


def register() -> None:
    try:
        if parts := enabled_parts():
            from .plugin import plug_in

            plug_in(parts)
    except Exception as error:  # SGLang would only log it, and go on without the kernels that were asked for
        raise SystemExit(f"{type(error).__name__}: {error}") from error
