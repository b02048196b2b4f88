"""Loads a model with vLLM's loader as one rank. Run as a script, with the job and the result's path."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import preloads
import vllm_on_cpu  # noqa: F401
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model


@contextmanager
def configured(store, rank=0, **options):
    """Yields vLLM's config, with the plugin loaded and the ranks joined through the file `store`."""
    usual = {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16", "enforce_eager": True, "max_model_len": 64}
    arguments = EngineArgs(**usual | {"skip_tokenizer_init": True} | options)
    with patch("vllm.triton_utils.HAS_TRITON", True):  # the official wheel wants it for its CPU kernels
        config = arguments.create_engine_config()
    ranks = config.parallel_config.tensor_parallel_size
    # With these instructions vLLM repacks plain weights, through CPU kernels that the official wheel lacks.
    probes = "_is_avx512_bf16_supported", "_is_amx_tile_supported"
    plain_cpu = patch.multiple("torch.cpu", **dict.fromkeys(probes, lambda: False))
    with set_current_vllm_config(config), plain_cpu, patch("torch.accelerator.empty_cache"):  # a CPU has none
        init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        ensure_model_parallel_initialized(ranks, 1)
        try:
            yield config
        finally:
            destroy_model_parallel()


def main(job, path):
    reports = []
    for options in job.pop("models"):
        preloads.preloaded.clear()
        with configured(**job | options) as config:
            reports.append(json.loads(json.dumps(preloads.report(get_model(vllm_config=config)))))
    Path(path).write_text(json.dumps(reports))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
