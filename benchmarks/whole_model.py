"""Qwen3.8-27B with random weights through transformers: speed beside bf16, or GPU memory while loading."""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, StaticCache

from nvrtc_kernels.bench.timing import graph_us
from nvrtc_kernels.integrations.transformers import quantize_model
from nvrtc_kernels.models.presets import PRESETS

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


@torch.no_grad()
def report_speed(title: str, model: PreTrainedModel, prompt: int, tokens: int) -> None:
    ids = torch.randint(model.config.vocab_size, (1, prompt), device=model.device)

    def generate(count: int) -> float:
        return seconds(lambda: model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False))

    generate(3)
    first = statistics.median(generate(1) for _ in range(3))
    eager = tokens / (generate(tokens + 1) - first)
    print(f"{title}: first token {first * 1e3:.0f} ms; {eager:.1f} tokens/s from generate()", end="", flush=True)

    cache, token = StaticCache(config=model.config, max_cache_len=prompt + 64), ids[:, -1:].clone()
    position = torch.full_like(token, prompt)
    model(ids, past_key_values=cache, logits_to_keep=1)

    def step() -> None:
        token.copy_(model(token, position_ids=position, past_key_values=cache).logits.argmax(-1))
        position.add_(1)

    print(f", {1e6 / graph_us([step], at_least=1):.1f} as a CUDA graph; {torch.cuda.memory_allocated() / 1e9:.1f} GB")


def speed(layers: int, prompt: int, tokens: int) -> None:
    model = random_model(num_hidden_layers=layers)
    print(f"{torch.cuda.get_device_name()}, {layers} layers, one sequence, a prompt of {prompt} tokens")
    report_speed("bf16, sdpa", model, prompt, tokens)
    print(f"quantising in place: {seconds(lambda: quantize_model(model, FORMATS)):.1f} s")
    for attention in ("sdpa", "nvrtc_kernels"):
        model.set_attn_implementation(attention)
        report_speed(f"NVFP4 and FP8, {attention}", model, prompt, tokens)


def report_memory(folder: str) -> None:
    size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    taken = seconds(lambda: AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", use_kernels=False))
    allocated, reserved = torch.cuda.max_memory_allocated() / size, torch.cuda.max_memory_reserved() / size
    print(f"{size / 1e9:.3f} GB loaded in {taken:.1f} s; peak {allocated:.3f}x allocated, {reserved:.3f}x reserved")


def memory(layers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        quantize_model(random_model(num_hidden_layers=layers), FORMATS).save_pretrained(folder, max_shard_size="5GB")
        report_memory(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--checkpoint", help="for memory: load this folder instead")
    options = parser.parse_args()
    if options.what == "speed":
        speed(options.layers, options.prompt, options.tokens)
    else:
        report_memory(options.checkpoint) if options.checkpoint else memory(options.layers)
