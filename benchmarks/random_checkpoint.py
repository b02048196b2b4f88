"""Writes a full-size checkpoint with random weights: random_checkpoint.py MODEL FOLDER.

The weights keep activations near 1, so routers spread their tokens and two runs' log-probabilities can be compared.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"  # after is_available(), vLLM could not fork
E4M3 = torch.float8_e4m3fn
E2M1_STD = 2.93  # of uniformly random codes
Tensors = dict[str, Tensor]  # by what follows a layer's name, each with a first dimension for the experts
Writer = Callable[[int, int, int, float], Tensors]  # from the experts, N, K and the weights' standard deviation

random_bytes = partial(torch.randint, dtype=torch.uint8, device=DEVICE)
randn = partial(torch.randn, device=DEVICE)


def plain(experts: int, n: int, k: int, std: float) -> Tensors:
    return {"weight": (randn(experts, n, k) * std).bfloat16()}


def nvfp4(experts: int, n: int, k: int, std: float) -> Tensors:
    scales = random_bytes(0x70, 0x7F, (experts, n, k // 16)).view(E4M3)  # about 275
    factors = {"weight_scale_2": std / E2M1_STD / 275, "input_scale": 16 / 2688}
    found = {"weight": random_bytes(256, (experts, n, k // 2)), "weight_scale": scales}
    return found | {name: torch.full((experts,), value) for name, value in factors.items()}


def fp8(experts: int, n: int, k: int, std: float) -> Tensors:
    factors = {"weight_scale": torch.full((experts,), std / 90), "input_scale": torch.full((experts,), 16 / 448)}
    return {"weight": (randn(experts, n, k) * 90).clamp(-448, 448).to(E4M3)} | factors


def nvfp4_alone(experts: int, n: int, k: int, std: float) -> Tensors:
    return {name: each for name, each in nvfp4(experts, n, k, std).items() if name != "input_scale"}


def fp8_block(experts: int, n: int, k: int, std: float) -> Tensors:
    scales = (torch.rand(experts, n // 128, k // 128) + 0.5) * std / 90
    return {"weight": (randn(experts, n, k) * 90).clamp(-448, 448).to(E4M3), "weight_scale_inv": scales}


def awq(experts: int, n: int, k: int, std: float) -> Tensors:
    zeros = 0x77 + random_bytes(2, (experts, k // 128, n // 2)) + 16 * random_bytes(2, (experts, k // 128, n // 2))
    scales = ((torch.rand(experts, k // 128, n) + 0.5) * std / 4.6).half()
    codes = random_bytes(256, (experts, k, n // 2))
    return {"qweight": codes.view(torch.int32), "qzeros": zeros.view(torch.int32), "scales": scales}


def config(architecture: str, kind: str, sizes: str, **more: Any) -> dict[str, Any]:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    names += " head_dim vocab_size"
    found = dict(zip(names.split(), map(int, sizes.split()), strict=True)) | {"max_position_embeddings": 32768}
    return found | {"architectures": [architecture], "model_type": kind, "dtype": "bfloat16"} | more


LLAMA_8B = config("LlamaForCausalLM", "llama", "32 4096 14336 32 8 128 128256")
QWEN3_8B = config("Qwen3ForCausalLM", "qwen3", "36 4096 12288 32 8 128 151936")
QWEN3_30B = config("Qwen3MoeForCausalLM", "qwen3_moe", "48 2048 6144 32 4 128 151936", norm_topk_prob=True)
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_27B = config("Qwen3_5ForCausalLM", "qwen3_5_text", "64 5120 17408 24 4 256 248320", mamba_ssm_dtype="float32")
QWEN3_27B |= {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 16, "partial_rotary_factor": 0.25}
QWEN3_27B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_conv_kernel_dim": 4}
QWEN3_27B |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "tie_word_embeddings": False}
GPT_OSS_20B = config("GptOssForCausalLM", "gpt_oss", "24 2880 2880 64 8 64 201088", max_position_embeddings=131072)
GPT_OSS_20B |= {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128, "swiglu_limit": 7.0}
ROUTERS = [f"model.layers.{index}.mlp.gate" for index in range(48)]
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}  # its layers are listed as they are written
MIXED["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any], Writer]] = {
    "Llama-3.1-8B NVFP4": (LLAMA_8B, NVFP4, nvfp4),
    "Qwen3-30B-A3B NVFP4": (QWEN3_30B, NVFP4 | {"ignore": ["lm_head", *ROUTERS]}, nvfp4),
    "Qwen3.6-27B NVFP4 and FP8": (QWEN3_27B, MIXED, nvfp4_alone),
    "Llama-3.1-8B AWQ": (LLAMA_8B, AWQ, awq),
    "Qwen3-8B block FP8": (QWEN3_8B, FP8, fp8_block),
    "Qwen3-30B-A3B block FP8": (QWEN3_30B, FP8 | {"modules_to_not_convert": ROUTERS}, fp8_block),
    "gpt-oss-20b MXFP4": (GPT_OSS_20B, MXFP4, plain),
}


def linear(name: str, write: Writer, n: int, k: int, gain: float = 1, experts: int = 1) -> Tensors:
    """With experts, the name has a place for each one's number."""
    parts = {leaf: tensor.cpu() for leaf, tensor in write(experts, n, k, gain / k**0.5).items()}
    return {f"{name.format(e)}.{leaf}": tensor[e] for leaf, tensor in parts.items() for e in range(experts)}


def norm(c: dict[str, Any], name: str, size: int) -> Tensors:
    """The hybrid's norms add 1 to their weight."""
    return {f"{name}.weight": torch.full((size,), "layer_types" not in c, dtype=torch.bfloat16)}


def small(name: str, *shape: int) -> Tensors:
    return {name: (torch.randn(shape) / 20).bfloat16()}


def attention(c: dict[str, Any], at: str, write: Writer) -> Iterator[Tensors]:
    hidden, heads, dim = c["hidden_size"], c["num_attention_heads"], c["head_dim"]
    keys = c["num_key_value_heads"] * dim
    shapes = {"q": (heads * dim, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, heads * dim)}
    if "layer_types" in c:  # q comes with a gate for the output, and the cache is FP8
        shapes["q"] = 2 * heads * dim, hidden
        yield {f"{at}.{name}_proj.{name}_scale": torch.tensor(16 / 448) for name in "kv"}
    for name, (n, k) in shapes.items():
        yield linear(f"{at}.{name}_proj", write, n, k, 0.3 if name == "o" else 1.5)
        if c["model_type"] == "gpt_oss":
            yield small(f"{at}.{name}_proj.bias", n) | small(f"{at}.sinks", heads)
    if c["model_type"].startswith("qwen3"):
        yield norm(c, f"{at}.q_norm", dim) | norm(c, f"{at}.k_norm", dim)


def delta_net(c: dict[str, Any], at: str) -> Iterator[Tensors]:
    hidden, heads, dim = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    qkv = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + heads * dim
    for name, write, n in (("qkv", fp8, qkv), ("z", fp8, heads * dim), ("a", plain, heads), ("b", plain, heads)):
        yield linear(f"{at}.in_proj_{name}", write, n, hidden)
    yield linear(f"{at}.out_proj", fp8, hidden, heads * dim, 0.15) | norm({}, f"{at}.norm", dim)
    yield {f"{at}.conv1d.weight": (torch.randn(qkv, 1, c["linear_conv_kernel_dim"]) / 2).bfloat16()}
    yield {f"{at}.{name}": torch.full((heads,), value).bfloat16() for name, value in (("A_log", -2), ("dt_bias", 0))}


def mlp(c: dict[str, Any], at: str, write: Writer) -> Iterator[Tensors]:
    hidden, width, experts = c["hidden_size"], c.get("moe_intermediate_size", c["intermediate_size"]), 1
    if "num_experts" in c:
        yield linear(f"{at}.gate", plain, experts := c["num_experts"], hidden)
        at += ".experts.{}"
    yield from (linear(f"{at}.{name}_proj", write, width, hidden, 1, experts) for name in ("gate", "up"))
    yield linear(f"{at}.down_proj", write, hidden, width, 0.3, experts)


def gpt_oss_mlp(c: dict[str, Any], at: str, _: Writer) -> Iterator[Tensors]:
    experts, hidden, width = c["num_local_experts"], c["hidden_size"], c["intermediate_size"]
    yield linear(f"{at}.router", plain, experts, hidden) | small(f"{at}.router.bias", experts)
    for name, n, k, exponent in (("gate_up", 2 * width, hidden, 119), ("down", hidden, width, 117)):
        stack = f"{at}.experts.{name}_proj"
        yield {f"{stack}_blocks": random_bytes(256, (experts, n, k // 32, 16)).cpu()}
        yield {f"{stack}_scales": random_bytes(exponent, exponent + 2, (experts, n, k // 32)).cpu()}
        yield small(f"{stack}_bias", experts, n)


def files(c: dict[str, Any], write: Writer) -> Iterator[list[Tensors]]:
    vocab, hidden = c["vocab_size"], c["hidden_size"]
    kinds = c.get("layer_types")
    head = linear("lm_head", write if kinds else plain, vocab, hidden, 2)
    yield [linear("model.embed_tokens", plain, vocab, hidden, hidden**0.5), head, norm(c, "model.norm", hidden)]
    for index in range(c["num_hidden_layers"]):
        at, feed_forward = f"model.layers.{index}", gpt_oss_mlp if c["model_type"] == "gpt_oss" else mlp
        norms = (norm(c, f"{at}.{name}_layernorm", hidden) for name in ("input", "post_attention"))
        mixer = attention(c, f"{at}.self_attn", fp8 if kinds else write)
        mixer = delta_net(c, f"{at}.linear_attn") if kinds and kinds[index] == "linear_attention" else mixer
        yield [*norms, *mixer, *feed_forward(c, f"{at}.mlp", write)]


def write_checkpoint(name: str, folder: Path) -> None:
    """config.json comes last."""
    c, quantisation, write = MODELS[name]
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)

    layers = {}

    def save(index: int, parts: list[Tensors]) -> None:
        tensors = {key: tensor.clone() for part in parts for key, tensor in part.items()}
        for layer in (key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")):
            is_fp8 = tensors[f"{layer}.weight"].dtype == E4M3
            layers[layer] = {"quant_algo": "FP8"} if is_fp8 else {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        save_file(tensors, folder / f"model-{index:03}.safetensors")

    with ThreadPoolExecutor(4) as pool:
        for each in [pool.submit(save, *file) for file in enumerate(files(c, write))]:
            each.result()
    quantisation = quantisation | {"quantized_layers": layers} if quantisation is MIXED else quantisation
    (folder / "config.json").write_text(json.dumps(c | {"quantization_config": quantisation}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    write_checkpoint(options.model, options.folder)
