"""What FP8 activations cost in perplexity: each weight format with them, and with 16-bit ones.

python benchmarks/fp8_perplexity.py HuggingFaceTB/SmolLM2-135M --windows 8
"""

import argparse
import math

import torch
from perplexity import text_windows
from transformers import AutoModelForCausalLM

import nvrtc_kernels as nk

FORMATS = "fp8,fp8_block,nvfp4,mxfp4,int4_g64,int4_g32"


def quantize_layers(model: torch.nn.Module, format: str, input_format: str | None) -> None:
    """All linear layers but the output head."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            stored = nk.quantize(layer.weight.data, format, per_row=format == "fp8")
            w = nk.pack_weight(*stored, format, dtype=layer.weight.dtype, input_format=input_format)
            model.set_submodule(name, nk.QuantLinear(w, layer.bias))


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [float(model(ids, labels=ids).loss) * len(ids) for ids in windows.to(model.device).split(2)]
    return math.exp(sum(losses) / len(windows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an unquantised one")
    parser.add_argument("--formats", default=FORMATS)
    parser.add_argument("--windows", type=int, default=32, help="of 1,024 tokens each")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = text_windows(options.model, options.windows)

    def measure(format: str | None, input_format: str | None = None) -> float:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16", use_kernels=False).to(device)
        if format:
            quantize_layers(model, format, input_format)
        return perplexity(model, windows)

    print(f"{windows.numel()} tokens on {device}; unquantised: {measure(None):.3f}", flush=True)
    for format in options.formats.split(","):
        plain, fp8 = measure(format), measure(format, "fp8")
        print(f"{format}: {plain:.3f} with 16 bits, {fp8:.3f} with FP8 ({fp8 / plain - 1:+.2%})", flush=True)
