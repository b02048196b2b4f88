"""Writes the tables of docs/support.md from the readers and the engine rule that prewarm and the plugins use."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nvrtc_kernels.checkpoints.algorithms import MODELOPT_ALGORITHMS
from nvrtc_kernels.checkpoints.schemes import read_scheme
from nvrtc_kernels.checkpoints.sources import Source
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.warmup.engine_rule import STAYS, Situation

PAGE = Path(__file__).parent.parent / "docs" / "support.md"
GPUS = {"Turing": "t4", "Ampere": "a100", "Ada": "l40s", "Hopper": "h100", "B200": "b200", "RTX Blackwell": "rtx5090"}
SITUATIONS = [Situation(gpu_target(name).capability) for name in GPUS.values()]


def compressed(kind: str, bits: int, activations: bool, **weights: Any) -> dict[str, Any]:
    numbers = {"type": kind, "num_bits": bits}
    group = {"targets": ["Linear"], "weights": numbers | weights, "input_activations": numbers if activations else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


CHECKPOINTS = {f"ModelOpt `{name}`": {"quant_algo": name} for name in MODELOPT_ALGORITHMS} | {
    "Native FP8, per tensor": {"quant_method": "fp8"},
    "Native FP8, in blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "Native MXFP4 experts, as gpt-oss has": {"quant_method": "mxfp4"},
    "AWQ": {"quant_method": "awq"},
    "GPTQ with 4 or 8 bits": {"quant_method": "gptq"},
    "compressed-tensors W4A16 or W8A16": compressed("int", 4, False, group_size=128),
    "compressed-tensors INT8 W8A8": compressed("int", 8, True),
    "compressed-tensors FP8, per tensor or row": compressed("float", 8, True),
    "compressed-tensors FP8, in blocks": compressed("float", 8, True, block_structure=[128, 128]),
    "compressed-tensors `NVFP4`": compressed("float", 4, True, group_size=16),
    "compressed-tensors `NVFP4A16`": compressed("float", 4, False, group_size=16),
    "compressed-tensors MXFP4": compressed("float", 4, False, group_size=32),
    "compressed-tensors MXFP8": compressed("float", 8, True, group_size=32),
}
ATTENTION: dict[str, dict[str, Any]] = {
    "A paged cache, 16-bit or FP8": {},
    "Prefill without a cache, 16-bit": {"paged": False},
    "Prefill without a cache, FP8": {"paged": False, "fp8": True},
    "Dense latent decode": {"head_dim": 64},
    "Sparse latent attention with 64 heads or more, padding included": {"sparse_heads": 64},
    "Sparse latent attention with fewer": {"sparse_heads": 16},
    "Heads of 512, as in Gemma 4's global layers and DeepSeek V4": {"head_dim": 512},
}


def weight_answers(settings: dict[str, Any]) -> list[str]:
    algorithm = read_scheme(Source({"quantization_config": settings}, {})).default
    return [each.answer(algorithm) for each in SITUATIONS]


def table(heading: str, rows: dict[str, list[str]]) -> str:
    """Each reason becomes a numbered note."""
    reasons: list[str] = []

    def cell(answer: str) -> str:
        verdict, _, reason = answer.partition(": ")
        reasons.extend([reason] if reason and reason not in reasons else [])
        short = "engine" if verdict == STAYS else verdict.partition(";")[0].replace(", with FP8 activations", ", FP8")
        return f"{short} ({reasons.index(reason) + 1})" if reason else short

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [line([heading, *GPUS]), line(["---"] * (len(GPUS) + 1))]
    lines += [line([name, *map(cell, answers)]) for name, answers in rows.items()]
    notes = [f"{number}. {reason[0].upper()}{reason[1:]}." for number, reason in enumerate(reasons, 1)]
    return "\n".join([*lines, "", *notes])


def filled(page: str) -> str:
    calls = {name: [each.attention_answer(**traits) for each in SITUATIONS] for name, traits in ATTENTION.items()}
    tables = {
        "weights": table("Checkpoint", {name: weight_answers(settings) for name, settings in CHECKPOINTS.items()}),
        "attention": table("Call", calls),
    }
    marked = r"(<!-- generated: (\w+) -->).*?(<!-- end -->)"
    return re.sub(marked, lambda match: f"{match[1]}\n\n{tables[match[2]]}\n\n{match[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
