"""Qwen3.8-27B with random weights through transformers: speed beside bf16, or GPU memory while loading."""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, StaticCache

from nvrtc_kernels.checkpoints.presets import PRESETS
from nvrtc_kernels.integrations.transformers import quantize_model
from nvrtc_kernels.tools.bench.timing import graph_us

PRESET = PRESETS["qwen3.8-27b"]
FORMATS = {
    name: entry["quant_algo"].lower() for name, entry in PRESET["quantization_config"]["quantized_layers"].items()
}


def random_model(**changes: int) -> PreTrainedModel:
    sizes = {name: value for name, value in PRESET.items() if name not in ("model_type", "quantization_config")}
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = AutoConfig.for_model("qwen3_5_text", **sizes | changes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def speeds_of(model: PreTrainedModel, attentions: dict[str, str], prompt: int, tokens: int) -> dict[str, object]:
    """The attentions take turns at the eager calls, since the host's speed drifts."""
    ids = torch.randint(model.config.vocab_size, (1, prompt), device=model.device)

    def generate(attention: str, count: int) -> float:
        model.set_attn_implementation(attention)
        return seconds(lambda: model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False))

    def medians(count: int, turns: int) -> list[float]:
        samples = [[generate(attention, count) for attention in attentions.values()] for _ in range(turns)]
        return [statistics.median(own) for own in zip(*samples, strict=True)]

    medians(tokens + 1, 1)  # compiles
    found: dict[str, object] = {}
    for title, first, whole in zip(attentions, medians(1, 9), medians(tokens + 1, 3), strict=True):
        model.set_attn_implementation(attentions[title])
        found[title] = {"first_seconds": first, "eager_rate": tokens / (whole - first)} | as_a_graph(model, ids)
    return found


@torch.no_grad()
def as_a_graph(model: PreTrainedModel, ids: torch.Tensor) -> dict[str, float]:
    prompt = ids.shape[1]
    cache, token = StaticCache(config=model.config, max_cache_len=prompt + 64), ids[:, -1:].clone()
    position = torch.full_like(token, prompt)
    model(ids, past_key_values=cache, logits_to_keep=1)

    def step() -> None:
        token.copy_(model(token, position_ids=position, past_key_values=cache).logits.argmax(-1))
        position.add_(1)

    return {"graph_rate": 1e6 / graph_us([step], at_least=1), "bytes": torch.cuda.memory_allocated()}


def speed(layers: int = 64, prompt: int = 1024, tokens: int = 16) -> dict[str, object]:
    model = random_model(num_hidden_layers=layers)
    found = speeds_of(model, {"bf16, torch's": "sdpa"}, prompt, tokens)
    quantize_model(model, FORMATS)
    return found | speeds_of(model, {"quantised, torch's": "sdpa", "quantised, ours": "nvrtc_kernels"}, prompt, tokens)


def memory_of(folder: str) -> dict[str, int]:
    """The checkpoint's bytes, and the peaks while it loads."""
    size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", use_kernels=False)
    return {"bytes": size, "allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def memory(layers: int = 8) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        quantize_model(random_model(num_hidden_layers=layers), FORMATS).save_pretrained(folder, max_shard_size="5GB")
        return memory_of(folder) | {"layers": layers}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--checkpoint", help="for memory: load this folder instead")
    options = parser.parse_args()
    if options.what == "speed":
        result = speed(options.layers, options.prompt, options.tokens)
    else:
        result = memory_of(options.checkpoint) if options.checkpoint else memory(options.layers)
    print(json.dumps(result, indent=2))
