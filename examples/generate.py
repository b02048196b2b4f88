"""Generates text from a checkpoint folder or a Hub model.

python examples/generate.py ./Qwen3.8-27B-NVFP4 "Why is the sky blue?"
python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --quantize fp8
"""

import argparse
import os
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from nvrtc_kernels import KernelError
from nvrtc_kernels.integrations.transformers import quantize_model


def generate(options: argparse.Namespace) -> None:
    if options.model.startswith((".", "/")) and not os.path.isdir(options.model):
        raise ValueError(f"{options.model} is no folder")
    turing = options.device != "cpu" and torch.cuda.get_device_capability() < (8, 0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(
        options.model,
        dtype=torch.float16 if turing else torch.bfloat16,
        device_map=options.device,
        attn_implementation=options.attention,
        use_kernels=False,  # keeps transformers from fetching other kernels from the Hub
    )
    if options.quantize:
        quantize_model(model, options.quantize)
    if tokenizer.chat_template and not options.raw:
        messages = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise ValueError("the prompt has no tokens")

    start = time.perf_counter()
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    ids = model.generate(**inputs.to(model.device), max_new_tokens=options.tokens, do_sample=False, streamer=streamer)
    count, seconds = ids.shape[1] - inputs["input_ids"].shape[1], time.perf_counter() - start
    print(f"{count} tokens in {seconds:.1f} s on {model.device}, any compiling included", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint folder or a Hub id")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--quantize", metavar="FORMAT", help="quantise a 16-bit model after loading it, as nvfp4 or fp8"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--raw", action="store_true", help="leave out the chat template")
    parser.add_argument("--attention", default="nvrtc_kernels", help="another attn_implementation, such as sdpa")
    parser.add_argument("--device", default="auto" if torch.cuda.is_available() else "cpu")
    try:
        generate(parser.parse_args())
    except (KernelError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
