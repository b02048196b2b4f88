"""Loading or quantising gives a model our norms, activation and routers, each only where it computes the same."""

import copy
import runpy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nvrtc_kernels.integrations import transformers as integration
from tests.support.paths import GOLDEN, ROOT
from tests.support.twins import assert_same_to_rounding, error_of, logits_of, tiny, write_twin

pytestmark = pytest.mark.filterwarnings("ignore:.*16-bit activations")
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 64, "num_key_value_heads": 2}
LATENT |= {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
# Each family's settings, and the calls of one forward pass.
FAMILIES = {
    "gemma3_text": ({}, {"rms_norm": 7, "join_gated": 1}),
    "deepseek_v3": (LATENT | {"moe_intermediate_size": 64}, {"rms_norm": 5, "join_gated": 1, "route": 1}),
    "gpt_oss": ({"num_local_experts": 8}, {"rms_norm": 3, "route": 1}),
    "cohere": ({"eos_token_id": 1}, {"join_gated": 1}),  # its norms take out the mean
    "llama": ({"hidden_act": "gelu"}, {"rms_norm": 3}),  # which is not the tanh form
}


class Calls(TorchDispatchMode):
    def __enter__(self):
        self.counts = Counter()
        return super().__enter__().counts

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "nvrtc_kernels" and not op.__name__.startswith(("linear", "moe")):
            self.counts[op.__name__.split(".")[0]] += 1
        return op(*arguments, **options or {})


def test_a_checkpoint_gives_its_twins_logits_through_them(device, dtype, tmp_path):
    model = integration.load(folder := GOLDEN / "tiny_qwen3_moe_mixed", device_map=device, dtype=dtype)
    with Calls() as counts:
        logits_of(copy.deepcopy(model), ids := torch.randint(64, (2, 18)))
    assert counts["route"] and counts["rms_norm"] > 4
    assert_same_to_rounding(model, write_twin(folder, tmp_path / "twin"), ids)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(*(each(ids.to(device), use_cache=False).logits for each in (model, compiled)))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_logits(family):
    model, ids = tiny(family, torch.float16, **FAMILIES[family][0]), torch.randint(64, (2, 9))
    for name, tensor in model.state_dict().items():
        if "norm" in name or "bias" in name or name.endswith(("gate.weight", "router.weight")):
            tensor.add_(torch.randn_like(tensor) / 8)
    plain = copy.deepcopy(integration.quantize_model(model.half(), "fp8"))
    for module in plain.modules():
        vars(module).pop("forward", None)
    expected = logits_of(plain, ids)
    with Calls() as counts:
        assert error_of(logits_of(model, ids), expected) < 4e-3
    assert counts == FAMILIES[family][1]


def test_gradients_still_pass_the_layers_that_are_not_quantised():
    plain, ids = tiny("llama", torch.float16, num_hidden_layers=2), torch.randint(64, (2, 9))
    model = integration.quantize_model(copy.deepcopy(plain), {"*.0.self_attn.q_proj": "fp8"})
    for each in (plain, model):
        each.requires_grad_(False).model.layers[1].input_layernorm.requires_grad_()
        each(ids, labels=ids).loss.backward()
    assert error_of(*(each.model.layers[1].input_layernorm.weight.grad.float() for each in (model, plain))) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny_qwen3_moe_mixed", "tiny_qwen3_5_mixed"])
def test_the_example_decodes_the_same_tokens_from_a_graph(name, dtype, monkeypatch):
    model = integration.load(GOLDEN / name, device_map="cuda", dtype=dtype, attn_implementation="nvrtc_kernels")
    greedy_tokens, replays = runpy.run_path(str(ROOT / "examples" / "generate.py"))["greedy_tokens"], []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    eager, graphed = (list(greedy_tokens(model, torch.tensor([[5, 9, 3]]).cuda(), 20, each)) for each in (False, True))
    assert graphed == eager and len(set(eager)) > 2 and len(replays) == 18
