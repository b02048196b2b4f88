"""Runs one rank of SGLang's model runner, without its server. Run as a script, with the job and the result's path."""

import json
import sys
from pathlib import Path

import preloads
import sglang_on_cpu
import torch
from prompts import NEW_TOKENS, PROMPTS


def start(job, rank, port, load_only):
    from sglang.benchmark import model_batch as steps
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.model_executor import model_runner
    from sglang.srt.platforms import current_platform
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    backend = sglang_on_cpu.import_flash_attention_backend()
    register_attention_backend("fa3")(backend)  # without the check for a GPU
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config  # keep a GPU's shapes
    current_platform.get_device = lambda *_: "cpu"
    sglang_on_cpu.offer_the_quantisations_of_a_gpu()
    sglang_on_cpu.replace_triton_kernels()
    load_plugins()
    options = {"device": "cpu", "dtype": "bfloat16", "attention_backend": "fa3", "skip_tokenizer_init": True}
    options |= {"max_total_tokens": 1024, "context_length": 64, "max_running_requests": 8, "host": "127.0.0.1"}
    arguments = ServerArgs(**options | {"disable_radix_cache": True} | job)
    arguments.resolve_once()
    ranks = steps.SpawnRanks(world_rank=steps.spawn_world_rank(arguments, tp_rank=rank, pp_rank=0), gpu_id=0)
    steps.publish(arguments, role="scheduler", ranks=ranks)
    steps._init_process_global_configs()
    steps.configure_logger(arguments)
    config = steps.ModelConfig.from_server_args(arguments)
    steps.bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
    steps.bootstrap.init_layer_runtime(model_config=config)
    steps.install_model_execution_configs(steps.resolve_model_execution_configs({steps.ModelRole.TARGET: config}))
    steps._SERVED_MODEL_SCOPE.enter_context(steps.model_role_scope(steps.ModelRole.TARGET))
    place = {"mem_fraction_static": 0.5, "gpu_id": 0, "nccl_port": port}
    runner = model_runner.ModelRunner(model_config=config, server_args=arguments, **place)
    if not load_only:
        runner.alloc_memory_pool()
        runner.init_attention_backends()
        runner.init_cuda_graphs()
    return runner


def generate(runner):
    from sglang.benchmark import model_batch as steps

    requests = steps.prepare_synthetic_inputs_for_latency_test(len(PROMPTS), 0, PROMPTS, NEW_TOKENS)
    *first, batch = steps.extend(requests, runner)
    history = [(first[0].clone(), first[1].clone())]
    while len(history) < NEW_TOKENS:
        history.append([each.clone() for each in steps.decode(history[-1][0], batch, runner)])
    tokens, logits = (torch.stack(each, 1) for each in zip(*history, strict=True))
    rows = zip(tokens.tolist(), logits.float().log_softmax(-1).tolist(), strict=True)
    return [{"tokens": ids, "logprobs": logprobs} for ids, logprobs in rows]


def main(job, path):
    reload, load_only = job.pop("reload", None), job.pop("load_only", False)
    runner = start(job, job.pop("rank"), job.pop("port"), load_only)
    result = {"ranks": [preloads.report(runner.model)]}
    if not load_only:
        result["outputs"] = generate(runner)
    if reload:
        succeeded, message = runner.weight_updater.update_weights_from_disk(reload, "auto")
        assert succeeded, message
        result["reloaded"] = generate(runner)
    Path(path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
