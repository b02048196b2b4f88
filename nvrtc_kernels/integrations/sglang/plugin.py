"""SGLang's settings, and turning the parts on."""

from ..engines.engine import Engine, require
from ..engines.switches import weight_only


def _is_deterministic() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().deterministic.enable_deterministic_inference)


SGLANG = Engine("SGLang", ("1.0.1",), _is_deterministic)


def plug_in(parts: set[str]) -> None:
    weight_only()  # a bad value fails now
    with SGLANG.plugging_in():
        require("sglang.srt.runtime_context:get_exec")
        if parts & {"linear", "moe"}:
            from . import quantization

            quantization.install(parts)
        if "attention" in parts:
            from . import attention

            attention.install()
