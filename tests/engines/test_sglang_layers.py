"""What the plugin leaves to SGLang, with SGLang's own configs, layers and backend."""

import os

import pytest
import sglang_generate
import torch
from runs import ALL, free_port
from sglang.srt.layers.linear import MergedColumnParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import modelopt_quant as modelopt
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

from nvrtc_kernels.integrations.engines import attention, policy
from nvrtc_kernels.integrations.sglang import register
from nvrtc_kernels.integrations.sglang.settings import SGLANG
from tests.integrations.test_engine_calls import fill_linear, fp4_operand
from tests.support.attention_oracle import Case
from tests.support.oracle import assert_rounded
from tests.support.paths import GOLDEN

FP8 = modelopt.ModelOptFp8Config(is_checkpoint_fp8_serialized=True, packed_modules_mapping={})
NVFP4 = modelopt.ModelOptFp4Config(is_checkpoint_nvfp4_serialized=True, group_size=16, packed_modules_mapping={})


@pytest.fixture(scope="module")
def runner():
    os.environ["NVRTC_KERNELS_ENABLE"] = ALL
    job = {"model_path": str(GOLDEN / "tiny_qwen3_moe_mixed"), "kv_cache_dtype": "bfloat16"}
    return sglang_generate.start(job, 0, free_port(), False)


@pytest.fixture
def log(runner, caplog):
    SGLANG._said.clear()
    caplog.set_level("INFO")
    return lambda: [line for line in caplog.messages if "stays with SGLang" in line]


def dense(config, k=128):
    options = {"quant_config": config, "prefix": "model.layers.0.mlp.gate_up_proj", "params_dtype": torch.bfloat16}
    return MergedColumnParallelLinear(k, [64, 64], bias=False, **options)


def test_turing_is_admitted(runner):
    configs = modelopt.ModelOptFp8Config, modelopt.ModelOptFp4Config, modelopt.ModelOptMixedPrecisionConfig
    assert [config.get_min_capability() for config in configs] == [75] * 3


def test_a_native_layer_stays_unless_the_user_insists(log, monkeypatch):
    monkeypatch.setattr(policy, "capability", lambda: 89)
    assert {type(dense(FP8).quant_method) for _ in range(2)} == {modelopt.ModelOptFp8LinearMethod}
    assert type(dense(NVFP4).quant_method).__name__ == "NvrtcLinearMethod"
    assert len(log()) == 1 and "FP8 activations natively" in log()[0]
    monkeypatch.setenv("NVRTC_KERNELS_WEIGHT_ONLY", "1")
    assert type(dense(FP8).quant_method).__name__ == "NvrtcLinearMethod"


def test_hopper_gives_fp8_layers_fp8_activations(monkeypatch):
    monkeypatch.setattr(policy, "capability", lambda: 90)
    assert [dense(config).quant_method.ours.problem.input_format for config in (FP8, NVFP4)] == ["fp8", None]


def test_a_draft_s_w4a16_head_may_lack_its_input_scale(runner):
    """SGLang's Nemotron-H draft allows that by the method's class."""
    config = modelopt.ModelOptFp4Config.from_config({"quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": []})
    head = ParallelLMHead(128, 64, params_dtype=torch.bfloat16, quant_config=config, prefix="lm_head")
    assert isinstance(head.quant_method, modelopt.ModelOptNvFp4A16LinearMethod)
    exact, x = fill_linear(head.quant_method.ours, head), torch.randn(3, 64, dtype=torch.bfloat16)
    head.quant_method.process_weights_after_loading(head)
    assert_rounded(head.quant_method.apply(head, x), exact.linear(x))


def test_an_unsupported_shape_gets_sglang_s_method(log):
    layer = dense(FP8, 72)
    assert type(layer.quant_method) is modelopt.ModelOptFp8LinearMethod and layer.weight.shape == (128, 72)
    assert len(log()) == 1 and "needs K to be a multiple of 16" in log()[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu"}, "activation gelu"),
        ({"gemm1_clamp_limit": 7.0}, "with a limit of 7"),
        ({"no_combine": True}, "summed"),
        ({"intermediate_size": 24}, "needs K to be a multiple of 16"),
    ],
)
def test_unsupported_experts_get_sglang_s_method(options, reason, log):
    given = {"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 48, "inplace": False} | options
    layer = FusedMoE(**given, layer_id=0, params_dtype=torch.bfloat16, quant_config=FP8, prefix="experts")
    assert type(layer.quant_method) is modelopt.ModelOptFp8MoEMethod and layer.runner is not None
    assert len(log()) == 1 and reason in log()[0]


def test_deterministic_inference_reaches_every_part(runner, monkeypatch):
    from sglang.srt.runtime_context import get_exec

    monkeypatch.setattr(attention, "flash_attn_with_kvcache", lambda *_, **options: options["num_splits"])
    q = torch.zeros(1, 1, 2, 64)
    for is_on in (False, True):
        with get_exec().deterministic.override(enable_deterministic_inference=is_on):
            experts = FusedMoE(4, 128, 48, 0, 2, params_dtype=torch.bfloat16, quant_config=NVFP4, prefix="experts")
            assert [each.quant_method.ours.problem.batch_invariant for each in (dense(FP8), experts)] == [is_on] * 2
            assert runner.attn_backend.flash_attn_with_kvcache(q, q, q, num_splits=0, ver=3) == is_on


def test_a_refused_attention_call_goes_to_sglang_s_own_function(runner, log):
    case = Case([4], [9], options={"causal": True})
    _, tensors, given = case.arguments()
    case.check(runner.attn_backend.flash_attn_varlen_func(*tensors, **given, ver=3))
    with pytest.raises(Exception) as caught:
        runner.attn_backend.flash_attn_varlen_func(*tensors, **given, only_qv=True, ver=3)
    assert any("flash_attention_v3" in str(entry.path) for entry in caught.traceback)
    assert len(log()) == 1 and "it sets only_qv" in log()[0]


def test_sm120_takes_small_products_inside_sglang_s_op(on_sm120, log, monkeypatch):
    monkeypatch.setattr(modelopt, "flashinfer_fp4_gemm", on_sm120, raising=False)
    monkeypatch.setattr(modelopt, "enable_flashinfer_fp4_gemm", True)
    assert type(dense(NVFP4).quant_method) is modelopt.ModelOptFp4LinearMethod
    (b, b_scales), alpha = fp4_operand(128, 128, "cpu"), torch.tensor(2.0**-17)
    op, only_for_cuda = torch.ops.sglang.fp4_gemm.default, torch.DispatchKeySet(torch.DispatchKey.CUDA)
    for rows in (16, 17):
        a, a_scales = fp4_operand(rows, 128, "cpu")
        y = op.redispatch(only_for_cuda, a.weight, b.weight.T, a_scales, b_scales.T, alpha, torch.bfloat16, 128)
        if rows == 16:
            assert_rounded(y, alpha * b.linear(a.exact()))
        else:
            assert not y.any()


def test_a_release_whose_hook_moved_stops_the_engine(runner, monkeypatch):
    monkeypatch.delattr(type(runner.attn_backend), "flash_attn_with_kvcache")
    with pytest.raises(SystemExit, match=r"cannot plug into SGLang 1\.0\.1: .*flash_attn_with_kvcache is missing"):
        register()
