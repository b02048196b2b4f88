"""SGLang's settings, as the shared code asks for them."""

from ..engines.engine import Engine


def _is_deterministic() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().deterministic.enable_deterministic_inference)


SGLANG = Engine("SGLang", ("1.0.1",), _is_deterministic)
