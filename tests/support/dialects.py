"""Tiny models, written as AWQ, GPTQ, compressed-tensors and native FP8 store them, beside their dequantised twins."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle import Weight
from tests.support.twins import tiny


def words(fields, bits):
    """Along the last dimension, the first field in the lowest bits."""
    shifted = fields.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).int()


def integers(dense, bits, group, symmetric):
    """Codes, scales and zero points that are near `dense`, and their exact value. Some scales are negative."""
    groups, middle = dense.float().unflatten(1, (-1, group if group > 0 else dense.shape[1])), 2 ** (bits - 1)
    scales = (groups.abs().amax(2) / middle * torch.randn(groups.shape[:2]).sign()).half()
    zeros = torch.full_like(scales, middle).long() + (0 if symmetric else torch.randint(-2, 3, scales.shape))
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 2**bits - 1).long()
    return codes.flatten(1), scales, zeros, ((codes - zeros[..., None]) * scales.float()[..., None]).flatten(1)


def awq(group=128, **more):
    def write(dense):
        codes, scales, zeros, exact = integers(dense, 4, group, False)
        qweight, qzeros = (
            words(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for each in (codes, zeros)
        )
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, exact

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True} | more, write


def gptq(bits=4, group=128, sym=True, version="gptq", **more):
    def write(dense):
        codes, scales, zeros, exact = integers(dense, bits, group, sym)
        g_idx = torch.arange(dense.shape[1]).int() // (dense.shape[1] // scales.shape[1])
        qzeros = words(zeros.T - int(version == "gptq"), bits)
        return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}, exact

    settings = {"bits": bits, "group_size": group, "sym": sym, "desc_act": False, "checkpoint_format": version}
    return {"quant_method": "gptq"} | settings | more, write


def compressed(bits=4, group=128, symmetric=True, packed=True, dtype=torch.float16, **more):
    def write(dense):
        codes, scales, zeros, exact = integers(dense, bits, group or 0, symmetric)
        if packed:
            tensors = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(dense.shape)}
        else:
            tensors = {"weight": (codes - 2 ** (bits - 1)).char()}
        if not symmetric:
            tensors["weight_zero_point"] = words(zeros.T, bits).T if packed else (zeros - 2 ** (bits - 1)).char()
        return tensors | {"weight_scale": scales.to(dtype)}, exact

    weights = {"type": "int", "num_bits": bits, "group_size": group, "symmetric": symmetric} | more
    config = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    config["format"] = "pack-quantized" if packed else "int-quantized"
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed"} | config, write


def native_fp8(block=128, e8m0=False, **more):
    def write(dense):
        n, k = dense.shape
        scales = torch.exp2(torch.randint(-11, -9, (-(-n // block), -(-k // block))).float())
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:n, :k]
        codes = (dense.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = scales.to(torch.float8_e8m0fnu) if e8m0 else scales
        return {"weight": codes, "weight_scale_inv": stored}, codes.float() * spread

    def write_whole(dense):
        scale = dense.float().abs().max() / 448
        codes = (dense.float() / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}, Weight("fp8", codes, scale, None).exact().float()

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block and [block, block]}
    return config | more, write if block else write_whole


def write_checkpoint(model, dialect, folder, edit=lambda tensors, config: None):
    """Quantises the decoder's projections. Returns the folders of the checkpoint and of its twin."""
    settings, write = dialect

    def quantise(key, dense):
        if key.endswith(("_proj.weight", "_proj_with_mqa.weight")):
            parts, exact = write(dense)
            return {key.removesuffix("weight") + leaf: part for leaf, part in parts.items()}, exact

    return _write(model, settings, quantise, folder, edit)


def tiny_gpt_oss(**values):
    """Its experts' inputs often pass the limit. Every token takes every expert."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 96, "sliding_window": 5}
    model = tiny("gpt_oss", **sizes | values)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(0, 4 if "gate_up" in name else 0.3)
        elif name.endswith("down_proj"):
            parameter.data /= 8
    return model


def write_gpt_oss(model, folder):
    def quantise(key, dense):
        if dense.dim() == 3:
            experts, k, n = dense.shape
            codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8)
            scales = torch.randint(-1, 2, (experts, n, k // 32)) + 127 + int((dense.float().std() / 3).log2())
            pairs = zip(codes, scales.byte(), strict=True)
            exact = torch.stack([Weight("mxfp4", *each, None).exact().T for each in pairs])
            return {f"{key}_blocks": codes.unflatten(2, (-1, 16)), f"{key}_scales": scales.byte()}, exact.float()

    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _write(model, {"quant_method": "mxfp4", "modules_to_not_convert": unconverted}, quantise, folder)


def _write(model, settings, quantise, folder, edit=lambda tensors, config: None):
    own, twin = folder / "model", folder / "twin"
    model.save_pretrained(twin)
    dense, config = load_file(twin / "model.safetensors"), json.loads((twin / "config.json").read_text())
    tensors = {}
    for key, tensor in list(dense.items()):
        parts, dense[key] = quantise(key, tensor) or ({key: tensor}, tensor)
        tensors |= {name: part.contiguous().clone() for name, part in parts.items()}
    config["quantization_config"] = json.loads(json.dumps(settings))
    edit(tensors, config["quantization_config"])
    own.mkdir()
    (own / "config.json").write_text(json.dumps(config))
    save_file(tensors, own / "model.safetensors", {"format": "pt"})
    dense = {key: tensor.contiguous().clone() for key, tensor in dense.items()}
    save_file(dense, twin / "model.safetensors", {"format": "pt"})
    return own, twin
