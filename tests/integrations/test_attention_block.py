"""The part `step` changes an attention block, or a residual's addition, only if it is exactly the usual one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import nvrtc_kernels as nk
from nvrtc_kernels.integrations.engines.attention_block import is_usual
from nvrtc_kernels.integrations.engines.residuals import fold_residuals


class Block(torch.nn.Module):
    def __init__(self, change, norms):
        super().__init__()
        self.change, self.gate = change, torch.nn.Linear(8, 64)
        for name in ("qkv_proj", "rotary_emb", "attn", "o_proj", *("q_norm", "k_norm") * norms):
            setattr(self, name, torch.nn.Identity())

    def forward(self, positions, hidden_states):
        change = self.change
        qkv = self.qkv_proj(hidden_states * (1 + (change == "scales x")))[0]
        q, k, v = (qkv.clamp(-8, 8) if change == "clips" else qkv).split([64, 16, 16], -1)
        if change == "norms after rotary":
            q, k = self.rotary_emb(positions, q, k)
        if hasattr(self, "q_norm"):
            shape = (len(q), -1) if change == "norms all heads at once" else (len(q), -1, 16)
            q, k = self.q_norm(q.reshape(shape)).flatten(1), self.k_norm(k.reshape(shape)).flatten(1)
        if change not in ("skips rotary", "norms after rotary"):
            q, k = self.rotary_emb(positions, q, k)
        if change == "scales q at far positions":
            q = q * (1 + positions[:, None] // 8192)
        out = self.attn(q, k, v)
        return self.o_proj(out * self.gate(hidden_states).sigmoid() if change == "gates" else out)[0]


@pytest.mark.parametrize("norms", [False, True])
def test_the_usual_block_is_recognised_and_left_whole(norms):
    block = Block(None, norms)
    assert is_usual(block, 4, 1, 16) and not is_usual(block, 2, 2, 16)
    assert isinstance(block.attn, torch.nn.Identity) and len(block.state_dict()) == 2


@pytest.mark.parametrize(
    "change",
    [
        "scales x",
        "clips",
        "norms after rotary",
        "norms all heads at once",
        "skips rotary",
        "scales q at far positions",
        "gates",
    ],
)
def test_any_other_block_is_not(change):
    assert not is_usual(Block(change, True), 4, 1, 16)


class Foreign(Block):
    def forward(self, hidden_states, position_embeddings, attention_mask=None, **others):
        from transformers.models.cohere import modeling_cohere
        from transformers.models.llama import modeling_llama

        parts = self.qkv_proj(hidden_states).split([64, 16, 16], -1)
        q, k, v = (x.unflatten(2, (-1, 16)).transpose(1, 2) for x in parts)
        q, k = (modeling_cohere if self.change else modeling_llama).apply_rotary_pos_emb(q, k, *position_embeddings)
        return self.o_proj(self.attn.forward(*(x[0].transpose(0, 1).flatten(1) for x in (q, k, v)))[None]), None


def test_a_block_from_transformers_must_pair_its_columns_as_llama_does():
    assert is_usual(Foreign(None, False), 4, 1, 16) and not is_usual(Foreign("interleaves", False), 4, 1, 16)


def test_only_a_plain_sum_is_folded_into_its_norm():
    def layers(x, y, weight):
        first = x + y
        second = first + nk.rms_norm(first, weight)
        early = second + y
        used = early * 2
        others = [nk.rms_norm(each, weight) for each in (x + weight, torch.add(x, y, alpha=2), x + 1, early)]
        return nk.rms_norm(second + used, weight), first, *others

    inputs = *torch.randn(2, 3, 16).half(), torch.randn(16).half()
    as_inductor = {torch.ops.aten.detach.default: lambda x: x}
    traced = make_fx(layers, as_inductor, tracing_mode="symbolic")(*inputs)
    fold_residuals(traced.graph), traced.graph.lint(), traced.recompile()
    norms = traced.graph.find_nodes(op="call_function", target=torch.ops.nvrtc_kernels.rms_norm.default)
    assert [node.args[3] is not None for node in norms] == [True, False, False, False, False, True]
    torch.testing.assert_close(traced(*inputs), layers(*inputs), rtol=0, atol=0)
