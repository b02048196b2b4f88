"""Makes vLLM on a CPU do two things as on a GPU: admit ungated experts, and run its own passes if a job asks."""

from vllm.config import CompilationMode
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.platforms import current_platform

_check = FusedMoEConfig.__post_init__


def _check_but_for_the_platform(config):
    try:
        _check(config)
    except NotImplementedError as error:
        if "is_act_and_mul=False" not in str(error):
            raise


FusedMoEConfig.__post_init__ = _check_but_for_the_platform


def keep_its_passes():
    update = current_platform.check_and_update_config

    def update_but_for_the_mode(config):
        update(config)
        config.compilation_config.mode, config.compilation_config.compile_sizes = CompilationMode.VLLM_COMPILE, []

    type(current_platform).check_and_update_config = staticmethod(update_but_for_the_mode)
