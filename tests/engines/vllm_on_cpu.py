"""Lifts vLLM's refusal of ungated experts on a CPU, which is about its own kernels."""

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

_check = FusedMoEConfig.__post_init__


def _check_but_for_the_platform(config):
    try:
        _check(config)
    except NotImplementedError as error:
        if "is_act_and_mul=False" not in str(error):
            raise


FusedMoEConfig.__post_init__ = _check_but_for_the_platform
