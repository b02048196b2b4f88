"""Generates text from a checkpoint folder or a Hub model, greedily, and on a GPU from a CUDA graph.

python examples/generate.py ./Qwen3.8-27B-NVFP4 "Why is the sky blue?"
python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --quantize fp8
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, StaticCache, TextStreamer

from nvrtc_kernels import KernelError
from nvrtc_kernels.integrations.transformers import load, quantize_model


def load_model(options: argparse.Namespace) -> torch.nn.Module:
    turing = options.device != "cpu" and torch.cuda.get_device_capability() < (8, 0)
    settings = {"dtype": torch.float16 if turing else torch.bfloat16, "device_map": options.device}
    settings |= {"attn_implementation": options.attention, "use_kernels": False}  # no kernels from the Hub
    config, _ = PreTrainedConfig.get_config_dict(options.model)
    is_quantised = "quantization_config" in config | config.get("text_config", {})
    model = (load if is_quantised else AutoModelForCausalLM.from_pretrained)(options.model, **settings)
    return quantize_model(model, options.quantize) if options.quantize else model


@torch.no_grad()
def greedy_tokens(model: torch.nn.Module, ids: torch.Tensor, count: int, wants_graph: bool) -> Iterator[int]:
    """Every step reads and writes the same tensors, so a CUDA graph can replay it without the host."""
    cache = StaticCache(config=model.config, max_cache_len=ids.shape[1] + count)
    token = model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1).to(ids.device)
    position = torch.full_like(token, ids.shape[1])

    def step() -> None:
        token.copy_(model(token, position_ids=position, past_key_values=cache).logits.argmax(-1))
        position.add_(1)

    # A sliding window's cache keeps its place on the host, where a graph cannot move it.
    is_on_one_gpu = ids.is_cuda and all(each.device == ids.device for each in model.parameters())
    uses_graph, run = wants_graph and is_on_one_gpu and not any(cache.is_sliding), step
    yield int(token)
    for index in range(1, count):
        if uses_graph and index == 2:  # the first step has loaded every kernel
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            run = graph.replay
        run()
        yield int(token)


def generate(options: argparse.Namespace) -> None:
    if options.model.startswith((".", "/")) and not os.path.isdir(options.model):
        raise ValueError(f"{options.model} is no folder")
    if options.tokens < 1:
        raise ValueError(f"--tokens must be at least 1, not {options.tokens}")
    tokenizer, model = AutoTokenizer.from_pretrained(options.model), load_model(options)
    if tokenizer.chat_template and not options.raw:
        messages = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise ValueError("the prompt has no tokens")

    ends = model.generation_config.eos_token_id
    streamer, times = TextStreamer(tokenizer, skip_special_tokens=True), [time.perf_counter()]
    for token in greedy_tokens(model, inputs["input_ids"].to(model.device), options.tokens, not options.no_graph):
        streamer.put(torch.tensor([token]))
        times.append(time.perf_counter())
        if token in (ends if isinstance(ends, list) else [ends]):
            break
    streamer.end()
    rate = f"; {(len(times) - 4) / (times[-1] - times[3]):.0f} tokens/s after the third" if times[4:] else ""
    seconds = f"{times[-1] - times[0]:.1f} s on {model.device}"
    print(f"{len(times) - 1} tokens in {seconds}, any compiling included{rate}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint folder or a Hub id")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--quantize", metavar="FORMAT", help="quantise a 16-bit model after loading it, as nvfp4 or fp8"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--raw", action="store_true", help="leave out the chat template")
    parser.add_argument("--no-graph", action="store_true", help="for a model whose step waits for the GPU")
    parser.add_argument("--attention", default="nvrtc_kernels", help="another attn_implementation, such as sdpa")
    parser.add_argument("--device", default="auto" if torch.cuda.is_available() else "cpu")
    try:
        generate(parser.parse_args())
    except (KernelError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
