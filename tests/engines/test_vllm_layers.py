"""vLLM's own layers and configs with the plugin on. It runs once for each release."""

import logging
import sys
from functools import partial
from types import SimpleNamespace

import preloads
import pytest
import torch
import vllm
from safetensors.torch import load_file
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm_load import configured, get_model

import nvrtc_kernels as nk
from nvrtc_kernels.integrations.engines import fp4, policy
from nvrtc_kernels.integrations.vllm import register
from nvrtc_kernels.integrations.vllm.settings import VLLM
from nvrtc_kernels.jit.target import gpu_target
from tests.support.oracle import assert_rounded
from tests.support.paths import GOLDEN
from tests.support.twins import exact_weight


@pytest.fixture(autouse=True)
def log(monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_ENABLE", "linear,moe")
    register()
    VLLM._said.clear()
    preloads.preloaded.clear()
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    yield lines
    logging.getLogger("vllm").removeHandler(handler)


@pytest.fixture
def engine(tmp_path_factory):
    store = tmp_path_factory.getbasetemp() / "store"
    return lambda name="tiny_llama_mixed", **options: configured(store, model=str(GOLDEN / name), **options)


def lines_with(log, words):
    return [line for line in log if "nvrtc_kernels:" in line and words in line]


def test_the_release_is_one_that_the_plugin_names():
    assert vllm.__version__.split("+")[0] in VLLM.tried


def exact(name, *layers):
    stored = load_file(GOLDEN / name / "model.safetensors")
    prefixes = [f"model.layers.0.{each}_proj." for each in layers]
    shards = [{key.removeprefix(p): stored[key] for key in stored if key.startswith(p)} for p in prefixes]
    return shards, torch.cat([exact_weight(**shard) for shard in shards]).double()


def assert_multiplies_by(module, weight):
    x = torch.randn(7, weight.shape[1], dtype=torch.bfloat16)
    y = module(x)
    assert_rounded(y[0] if module.return_bias else y, x.double() @ weight.T)


@pytest.mark.parametrize("algorithm", ["nvfp4", "w4a16_nvfp4", "fp8", "fp8_pc_pt", "mixed", "mxfp8"])
def test_each_export_s_layers_are_exact(algorithm, engine):
    with engine(name := f"tiny_llama_{algorithm}") as config:
        assert config.quant_config.get_min_capability() == 75
        layer = get_model(vllm_config=config).model.layers[0]
        assert_multiplies_by(layer.self_attn.qkv_proj, exact(name, "self_attn.q", "self_attn.k", "self_attn.v")[1])
        assert_multiplies_by(layer.mlp.gate_up_proj, exact(name, "mlp.gate", "mlp.up")[1])
        assert_multiplies_by(layer.mlp.down_proj, exact(name, "mlp.down")[1])


def test_block_fp8_is_exact(engine):
    shards, weight = exact("tiny_llama_fp8_pb_wo", "mlp.gate", "mlp.up")
    with engine("tiny_llama_fp8_pb_wo") as config:
        layer = dense(config, "mlp.gate_up_proj")
        for index, shard in enumerate(shards):
            for name, tensor in shard.items():
                getattr(layer, name).weight_loader(getattr(layer, name), tensor, index)
        layer.quant_method.process_weights_after_loading(layer)
        assert_multiplies_by(layer, weight)


def test_vllm_can_dequantise_a_layer_that_we_created(engine):
    """Some of its models run chosen FP8 layers in 16 bits."""
    module = pytest.importorskip("vllm.model_executor.layers.quantization.dequant_linear")
    codes, scales = (torch.randn(256, 256) * 50).to(torch.float8_e4m3fn), torch.rand(2, 2) / 500
    with engine():
        build = partial(ReplicatedLinear, 256, 256, bias=False, params_dtype=torch.bfloat16, prefix="q_a_proj")
        layer = module.bf16_linear(build, Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128]))
        for parameter, tensor in ((layer.weight, codes), (layer.weight_scale_inv, scales)):
            parameter.weight_loader(parameter, tensor)
        assert hasattr(layer.quant_method.base, "ours")
        layer.quant_method.process_weights_after_loading(layer)
    assert torch.equal(layer.weight, (codes.float() * scales.kron(torch.ones(128, 128))).bfloat16())


def test_experts_are_exact_through_vllm_s_runner(engine):
    stored, name = load_file(GOLDEN / "tiny_qwen3_moe_mixed" / "model.safetensors"), "tiny_qwen3_moe_mixed"
    with engine(name) as config:
        model = get_model(vllm_config=config)
    for index, layer in enumerate(model.model.layers):

        def weight(expert, leaf, index=index):
            prefix = f"model.layers.{index}.mlp.experts.{expert}.{leaf}_proj."
            return exact_weight(**{key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)})

        x, ids, weights = torch.randn(9, 128).bfloat16(), torch.randint(4, (9, 2)).int(), torch.rand(9, 2)
        gate, up, down = (torch.stack([weight(e, leaf) for e in range(4)])[ids] for leaf in ("gate", "up", "down"))
        inputs = x.float()[:, None, :, None]
        expected = (
            (down @ (torch.nn.functional.silu(gate @ inputs) * (up @ inputs)))[..., 0] * weights[..., None]
        ).sum(1)
        y = layer.mlp.experts.routed_experts.forward_modular(x, weights, ids)
        assert (y - expected).norm() < 0.005 * expected.norm()


def dense(config, name, k=128):
    options = {"quant_config": config.quant_config, "prefix": f"model.layers.0.{name}", "params_dtype": torch.bfloat16}
    return MergedColumnParallelLinear(k, [256, 256], bias=False, **options)


def method_for(config, name="mlp.down_proj"):
    """Without making the weights, for which vLLM's own methods need a GPU."""
    with torch.device("meta"):
        layer = MergedColumnParallelLinear(128, [256, 256], bias=False)
    return config.quant_config.get_quant_method(layer, f"model.layers.0.{name}")


@pytest.mark.parametrize(
    ("name", "capability", "reason"),
    [("fp8", 89, "FP8 activations natively"), ("nvfp4", 100, "FP4 activations natively"), ("nvfp4", 90, None)],
)
def test_native_layers_stay_unless_the_user_insists(name, capability, reason, engine, log, monkeypatch):
    monkeypatch.setattr(policy, "capability", lambda: capability)
    monkeypatch.setattr(fp4, "current_target", lambda: gpu_target("b200"))
    with engine(f"tiny_llama_{name}") as config:
        for _ in range(2):
            assert type(method_for(config)).__name__ == ("ModelOptLinearMethod" if reason else "NvrtcLinearMethod")
        assert len(lines_with(log, "stays with vLLM")) == len(lines_with(log, str(reason))) == bool(reason)
        monkeypatch.setenv("NVRTC_KERNELS_WEIGHT_ONLY", "1")
        assert type(method_for(config)).__name__ == "NvrtcLinearMethod"


@pytest.mark.parametrize(("name", "switch"), [("fp8", "0"), ("fp8_pc_pt", "0"), ("nvfp4", "1")])
def test_hopper_gives_large_batches_fp8_activations(name, switch, engine, log, monkeypatch):
    monkeypatch.setattr(policy, "capability", lambda: 90)
    monkeypatch.setenv("NVRTC_KERNELS_FP8_ACTIVATIONS", switch)
    with engine(name := f"tiny_llama_{name}") as config:
        layer = get_model(vllm_config=config).model.layers[0].mlp.down_proj
        assert_multiplies_by(layer, weight := exact(name, "mlp.down")[1])
        x = torch.randn(200, weight.shape[1], dtype=torch.bfloat16)
        expected = x.double() @ weight.T
        assert 0.01 < (layer.quant_method.apply(layer, x) - expected).norm() / expected.norm() < 0.05
    assert lines_with(log, "with FP8 activations in large batches") and not lines_with(log, "stays with vLLM")


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_sm120_leaves_the_layer_and_hooks_its_products(is_deterministic, on_sm120, engine, monkeypatch):
    flashinfer = SimpleNamespace(mm_fp4=on_sm120)
    with engine("tiny_llama_nvfp4") as config:
        monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_deterministic)))
        monkeypatch.setattr(modelopt, "select_linear_kernel", lambda *_, **__: None)  # a CPU has none
        monkeypatch.setattr(modelopt, "expose_input_quant_key", lambda *_: None)
        assert type(dense(config, "mlp.gate_up_proj").quant_method) is modelopt.ModelOptLinearMethod
    assert (flashinfer.mm_fp4 is on_sm120) == is_deterministic
    assert fp4._loaded == (set() if is_deterministic else {(512, 128, torch.bfloat16)})


def test_a_strict_scheme_keeps_its_activations(engine, log, monkeypatch):
    if not hasattr(envs, "VLLM_STRICT_QUANT_SCHEME"):
        pytest.skip("this release has no such switch")
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    with engine() as config:
        assert type(method_for(config, "self_attn.o_proj")).__name__ == "ModelOptLinearMethod"
        assert type(method_for(config)).__name__ == "NvrtcLinearMethod"  # it is W4A16
    assert len(lines_with(log, "VLLM_STRICT_QUANT_SCHEME forbids")) == 1


def test_only_the_named_parts_are_taken(engine, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_ENABLE", "moe")
    register()
    with engine() as config:
        assert type(method_for(config)).__name__ == "ModelOptLinearMethod"


def test_an_unsupported_shape_gets_vllm_s_method_and_one_line(engine, log):
    with engine("tiny_llama_fp8") as config:
        layers = [dense(config, "mlp.gate_up_proj", 72) for _ in range(2)]
    assert all(type(each.quant_method).__name__ == "ModelOptLinearMethod" for each in layers)
    assert layers[0].weight.shape == (512, 72)
    assert len(lines_with(log, "stays with vLLM")) == len(lines_with(log, "needs K to be a multiple of 16")) == 1


def test_another_quantisation_gets_one_line(engine, log):
    class Other(modelopt.ModelOptFp8Config):
        """A subclass may mean something else."""

    with engine("tiny_llama_fp8") as config:
        config.quant_config.__class__ = Other
        for index in range(2):
            LinearBase(128, 128, quant_config=config.quant_config, prefix=f"model.layers.{index}.mlp.down_proj")
    assert len(lines_with(log, "every modelopt layer stays with vLLM")) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu"}, "the activation gelu"),
        ({"apply_router_weight_on_input": True}, "weights on the input"),
        ({"activation": "gelu_tanh", "swiglu_limit": 7.0}, "take one"),
        ({"intermediate_size": 24}, "needs K to be a multiple of 16"),
    ],
)
def test_unsupported_experts_are_handed_to_vllm(options, reason, engine, log):
    with engine("tiny_qwen3_moe_mixed") as config:
        given = {"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 48} | options
        given |= {"params_dtype": torch.bfloat16, "quant_config": config.quant_config}
        with pytest.raises(NotImplementedError, match="NvFp4 MoE backend"):  # it has none for a CPU
            FusedMoEFactory(**given, prefix="model.layers.0.mlp.experts")
    assert len(lines_with(log, "stays with vLLM")) == len(lines_with(log, reason)) == 1


@pytest.mark.parametrize(("scoring", "has_bias"), [("sigmoid", True), ("softmax", False)])
def test_our_router_chooses_as_vllm_s_grouped_one_does(scoring, has_bias):
    from vllm.model_executor.layers.fused_moe.router import grouped_topk_router as theirs

    from nvrtc_kernels.integrations.vllm.router import selection_of

    logits, bias = torch.randn(50, 64), torch.randn(64) / 8 if has_bias else None
    router = theirs.GroupedTopKRouter(6, 64, 8, 3, has_bias, scoring, 2.5, bias)
    with torch.compiler.set_stance("force_eager"):
        weights, ids = router._compute_routing(logits, logits, None)
    pairs = (ids, weights), selection_of(router).reference(logits, bias, None)
    torch.testing.assert_close(*(torch.zeros(50, 64).scatter(1, ids.long(), weights) for ids, weights in pairs))
    router.num_fused_shared_experts = 1
    with pytest.raises(nk.UnsupportedError, match="shared experts"):
        selection_of(router)


def test_batch_invariance_reaches_the_layers(engine, monkeypatch):
    with engine("tiny_qwen3_moe_mixed") as config:
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        layer = dense(config, "self_attn.o_proj")
    assert layer.quant_method.ours.problem.batch_invariant


@pytest.mark.parametrize("switch", ["WEIGHT_ONLY", "FP8_ACTIVATIONS"])
def test_compiled_graphs_are_keyed_by_our_switches(switch, monkeypatch):
    before = envs.compile_factors()
    monkeypatch.setenv(f"NVRTC_KERNELS_{switch}", "1")
    assert envs.compile_factors() != before and "linear,moe" in before["NVRTC_KERNELS_ENABLE"]


def test_a_direct_reload_is_declined(engine):
    direct = pytest.importorskip("vllm.model_executor.model_loader.reload.direct")
    with engine() as config:
        assert direct._module_refusal(get_model(vllm_config=config)) == "nvrtc_kernels"
    assert direct._module_refusal(torch.nn.Linear(1, 1)) is None


def test_a_release_whose_hook_moved_is_refused(monkeypatch):
    monkeypatch.setattr(vllm.model_executor.layers.fused_moe.FusedMoEMethodBase, "apply", lambda self, layer, x: x)
    with pytest.raises(nk.UnsupportedError, match=r"cannot plug into vLLM .*FusedMoEMethodBase.apply takes .*0\.35\.0"):
        register()
