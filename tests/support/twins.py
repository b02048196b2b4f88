"""Quantised checkpoints beside their twins: the same model with dequantised weights, loaded by transformers alone."""

import json
import shutil
import warnings
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.oracle import Weight
from tests.support.paths import GOLDEN


def _nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def _exact_integers(qweight=None, qzeros=None, scales=None, g_idx=None, **rest):
    """Four bits from AWQ, GPTQ v1, or compressed-tensors without zero points."""
    if qweight is None:
        codes, scales = _nibbles(rest["weight_packed"]) - 8, rest["weight_scale"]
        return codes * scales.float().repeat_interleave(codes.shape[1] // scales.shape[1], 1)
    if g_idx is not None:
        return ((_nibbles(qweight.T).T - _nibbles(qzeros)[g_idx] - 1) * scales.float()[g_idx]).T.contiguous()
    groups = torch.arange(len(qweight)) // (len(qweight) // len(scales))
    rows = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]).argsort() + torch.arange(0, scales.shape[1], 8)[:, None]
    return ((_nibbles(qweight) - _nibbles(qzeros)[groups])[:, rows.flatten()] * scales.float()[groups]).T.contiguous()


def exact_weight(weight=None, weight_scale=None, weight_scale_2=None, **rest):
    if "qweight" in rest or "weight_shape" in rest:
        return _exact_integers(weight_scale=weight_scale, **rest)
    if "weight_scale_inv" in rest:
        return Weight("fp8_block", weight, rest["weight_scale_inv"], None).exact().float()
    if weight is None:
        weight, weight_scale_2 = rest["weight_packed"], 1 / rest["weight_global_scale"].double()
    if weight_scale.dtype == torch.uint8:
        format = "mxfp4" if weight.dtype == torch.uint8 else "mxfp8"
    elif weight.dtype != torch.uint8 and weight_scale.dim() > 1 and len(weight_scale) < len(weight):
        format, weight_scale = "fp8_block", weight_scale.reshape(len(weight_scale), -1)
    else:
        format = "nvfp4" if weight.dtype == torch.uint8 else "fp8"
    return Weight(format, weight, weight_scale, weight_scale_2).exact().float()


def write_twin(folder, twin):
    tensors = load_file(folder / "model.safetensors")
    scales = ".weight_scale", ".weight_scale_inv", ".scales"
    for layer in [key.rpartition(".")[0] + "." for key in tensors if key.endswith(scales)]:
        keys = [key for key in tensors if key.startswith(layer) and key != f"{layer}bias"]
        tensors[f"{layer}weight"] = exact_weight(**{key.removeprefix(layer): tensors.pop(key) for key in keys})
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    twin.mkdir(parents=True)
    (twin / "config.json").write_text(json.dumps(config))
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return twin


def tiny(model_type, dtype=torch.bfloat16, **values):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 64, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.08}
    config = AutoConfig.for_model(model_type, **sizes | values)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def load(folder, device="cpu", **options):
    """With use_kernels, transformers would fetch other kernels from the Hub."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*16-bit activations")
        return AutoModelForCausalLM.from_pretrained(folder, device_map=device, use_kernels=False, **options)


@contextmanager
def edited(name, folder):
    """Copies a golden checkpoint. Yields its tensors and its JSON files by name, and writes back what is left."""
    shutil.copytree(GOLDEN / name, folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(GOLDEN / name / "model.safetensors").items()}
    files = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    yield tensors, files
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(files[path.stem])) if path.stem in files else path.unlink()


@torch.no_grad()
def logits_of(model, ids, routes=None, **inputs):
    """Rounding may flip a close choice of experts. An empty `routes` records the choices; a full one repeats them."""

    def hook(name):
        def route(module, args):
            if len(args) == 1:  # Llama 4 gives its experts no routes
                return args
            chosen, weights = routes.setdefault(name, args[1:])
            return args[0], chosen.to(args[1]), weights.to(args[2])

        return route

    experts = [(name, each) for name, each in model.named_modules() if name.endswith(".experts") and routes is not None]
    hooks = [module.register_forward_pre_hook(hook(name)) for name, module in experts]
    logits = model(ids.to(model.device), **inputs).logits.float().cpu()
    for each in hooks:
        each.remove()
    return logits


def error_of(found, exact):
    return float((found - exact).norm() / exact.norm())


def assert_same_to_rounding(model, twin, ids):
    """As near to the fp32 twin as that twin is when it runs in the model's dtype. Returns both errors."""
    routes = {}
    exact = logits_of(load(twin, dtype=torch.float32), ids, routes)
    rounding = error_of(logits_of(load(twin, dtype=model.dtype), ids, routes), exact)
    error = error_of(logits_of(model, ids, routes), exact)
    assert error <= 1.3 * rounding <= 5 * torch.finfo(model.dtype).eps
    return error, rounding
