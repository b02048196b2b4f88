"""Starts vLLM, generates, and writes what it got. Run as a script, with the job and the result's path."""

import json
import sys

import preloads
import vllm_on_cpu
from prompts import NEW_TOKENS, PROMPTS


class Worker:
    """vLLM imports this into each worker before it loads the model."""

    def report(self):
        return json.dumps(preloads.report(self.model_runner.get_model()))


def generate(llm):
    from vllm import SamplingParams

    def table(steps):
        return [[step[token].logprob for token in sorted(step)] for step in steps]

    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=-1, detokenize=False)
    outputs = [each.outputs[0] for each in llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling)]
    return [{"tokens": list(each.token_ids), "logprobs": table(each.logprobs)} for each in outputs]


def repeat(llm):
    """Long greedy runs, which come to repeat themselves, and how many drafted tokens they accepted."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling)
    counts = [each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens"]
    return {"repeated": [list(each.outputs[0].token_ids) for each in outputs], "accepted": sum(counts)}


def main(job, path):
    from vllm import LLM

    reload, repeats = job.pop("reload", None), job.pop("repeats", False)
    if job.pop("passes", False):
        vllm_on_cpu.keep_its_passes()
    options = {"dtype": "bfloat16", "kv_cache_dtype": "auto", "enforce_eager": True, "max_model_len": 64}
    options |= {"skip_tokenizer_init": True, "max_logprobs": -1, "worker_extension_cls": "vllm_generate.Worker"}
    options |= {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.1, "max_num_batched_tokens": 128}
    llm = LLM(**options | {"max_num_seqs": 4, "disable_log_stats": not repeats} | job)
    result = repeat(llm) if repeats else {"outputs": generate(llm)}
    result["ranks"] = [json.loads(each) for each in llm.collective_rpc("report")]
    if reload:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        llm.reset_prefix_cache()
        result["reloaded"] = generate(llm)
    with open(path, "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
