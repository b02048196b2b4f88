"""What prewarm says that the engine plugins would do."""

import json

import pytest

import nvrtc_kernels as nk
from tests.command.test_command import command
from tests.models.test_models import DEEPSEEK_V4, LLAMA

FP8 = LLAMA | {"quantization_config": {"quant_method": "fp8"}}
MOE = FP8 | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 128}
STAYS = "stays with the engine: "


@pytest.fixture
def answers(tmp_path):
    def ask(config, gpu, op):
        (tmp_path / "config.json").write_text(json.dumps(config))
        shapes = nk.prewarm(tmp_path, gpu, dry_run=True).shapes
        return sorted({answer for shape in shapes if shape["op"] == op for answer in shape["plugins"].values()})

    return ask


@pytest.mark.parametrize(
    ("config", "gpu", "op", "start"),
    [
        (FP8, "a100", "linear", "ours"),
        (FP8, "h100", "linear", "ours, with FP8 activations"),
        (FP8, "l4", "linear", f"{STAYS}this GPU multiplies FP8"),
        (MOE, "h100", "moe", "ours, with FP8 activations"),
        (MOE | {"hidden_act": "situ"}, "h100", "moe", f"{STAYS}nk.moe cannot run"),
        (FP8, "t4", "attention", f"{STAYS}the engine does not call FlashAttention"),
        (FP8, "h100", "attention", "ours"),
        (DEEPSEEK_V4, "h100", "attention", f"{STAYS}its heads are wider"),
    ],
)
def test_each_kind_of_layer_gets_its_answer(config, gpu, op, start, answers):
    found = answers(config, gpu, op)
    assert found and all(answer.startswith(start) for answer in found)


def test_a_weight_that_the_model_reads_itself_is_named(answers):
    assert answers(DEEPSEEK_V4, "a100", "linear") == ["ours", f"wo_a {STAYS}the model reads its weight itself"]


def test_the_command_prints_them_for_a_model_and_none_for_a_shape():
    options = "--gpu", "a100", "--dry-run"
    assert "on a100, linear in nvfp4: ours\n" in command("prewarm", "--model", "llama-3.1-8b", *options)
    assert "vLLM" not in command("prewarm", "--shape", "128x128", *options)
