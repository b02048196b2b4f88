"""vLLM's settings, as the shared code asks for them."""

from ..engines.engine import Engine


def _is_deterministic() -> bool:
    from vllm import envs

    return bool(envs.VLLM_BATCH_INVARIANT)


def _strict_switch() -> str | None:
    from vllm import envs

    return "VLLM_STRICT_QUANT_SCHEME" if getattr(envs, "VLLM_STRICT_QUANT_SCHEME", False) else None


VLLM = Engine("vLLM", ("0.32.0", "0.35.0"), _is_deterministic, _strict_switch)
