"""The vLLM plugin. vLLM imports this module and calls register() in each of its processes."""

from ..engines.switches import enabled_parts


def register() -> None:
    if parts := enabled_parts():
        from .plugin import plug_in

        plug_in(parts)
