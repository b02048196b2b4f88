"""Perplexity on Python's own help text: a quantised checkpoint on our kernels beside 16-bit models on torch's.

python tests/golden/export.py HuggingFaceTB/SmolLM2-135M mixed out    # needs ModelOpt
python benchmarks/perplexity.py out/quantized out/twin HuggingFaceTB/SmolLM2-135M
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvrtc_kernels.integrations.transformers  # noqa: F401


def text_windows(tokenizer: str, count: int) -> torch.Tensor:
    text = "\n".join(topics[name] for name in sorted(topics))
    ids = AutoTokenizer.from_pretrained(tokenizer)(text, return_tensors="pt", verbose=False).input_ids[0]
    return ids[: len(ids) // 1024 * 1024].view(-1, 1024)[:count]


@torch.no_grad()
def perplexity(name: str, windows: torch.Tensor, **options: object) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, use_kernels=False, **options)
    losses = [float(model(ids, labels=ids).loss) for ids in windows[:, None].to(model.device)]
    return math.exp(sum(losses) / len(losses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("others", nargs="+", help="its dequantised twin, and any further models")
    parser.add_argument("--windows", type=int, default=32, help="of 1,024 tokens each")
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = text_windows(options.checkpoint, options.windows)
    place = {"dtype": options.dtype, "device_map": device}
    ours = {
        attention: perplexity(options.checkpoint, windows, attn_implementation=attention, **place)
        for attention in ("nvrtc_kernels", "sdpa")
    }
    print(f"{windows.numel()} tokens on {device}, {options.dtype}")
    for attention, value in ours.items():
        print(f"{options.checkpoint} with {attention} attention: {value:.3f}")
    for name in options.others:
        for dtype in (options.dtype, "float32"):
            value = perplexity(name, windows, **place | {"dtype": dtype})
            differences = ", ".join(f"{each / value - 1:+.2%}" for each in ours.values())
            print(f"{name} in {dtype}: {value:.3f} (ours: {differences})")
