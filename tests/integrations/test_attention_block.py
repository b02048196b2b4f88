"""The part `step` changes a module, or a part of a compiled graph, only if it is exactly the usual one."""

from collections import Counter

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import nvrtc_kernels as nk
from nvrtc_kernels.integrations.engines.attention_block import is_usual
from nvrtc_kernels.integrations.engines.gated_mlp import feeds_only_its_activation
from nvrtc_kernels.integrations.engines.passes import fold_residuals, fuse_norms
from nvrtc_kernels.integrations.twins import norm_by_trial
from tests.support.oracle import random_weight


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


def test_a_norm_joins_a_linear_layer_only_if_nothing_else_uses_it():
    w, bias = random_weight(32, 16, "nvfp4").pack(torch.float16, gated=True), torch.randn(32)

    def layers(x, y, weight, tiles, scales, bias):
        def linear(x, bias=None):
            return torch.ops.nvrtc_kernels.linear(x, tiles, scales, bias, "nvfp4:swiglu", 32, False)

        total, joined = x + y, []
        flattened = linear(nk.rms_norm(total, weight).view(-1, 16), bias).view(x.shape)
        direct, shared = linear(nk.rms_norm(flattened, weight)), nk.rms_norm(y, weight)
        late_bias = linear(nk.rms_norm(x, weight), bias * 2)
        for earlier in (linear(y), linear(y[:1].view(-1, 16)).view(1, 3, 16), direct):
            added = x[: len(earlier)] + earlier
            joined += [linear(nk.rms_norm(added, weight)), added]
        return total, direct, linear(shared), shared, late_bias, *joined

    inputs = *torch.randn(2, 2, 3, 16).half(), torch.randn(16).half(), w._tiles, w._scales, bias
    traced = make_fx(layers, {torch.ops.aten.detach.default: lambda x: x}, tracing_mode="fake")(*inputs)
    fuse_norms(traced.graph), traced.graph.lint(), traced.recompile()
    ours = [node.target.__name__ for node in traced.graph.nodes if "nvrtc" in str(node.target)]
    counts = Counter(name.split(".")[0] for name in ours)
    assert counts == {"norm_linear": 3, "rms_norm": 2, "linear": 2, "linear_norm_linear": 2}
    torch.testing.assert_close(traced(*inputs), layers(*inputs), rtol=0, atol=0)


class Mlp(torch.nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.gate_up_proj, self.act_fn, self.down_proj = change, *(torch.nn.Identity() for _ in range(3))

    def forward(self, x):
        product = self.gate_up_proj(x)
        y = self.down_proj(self.act_fn(product.clamp(max=7) if self.change == "clamps" else product))
        return y * product.mean() if self.change == "reuses" else y


def test_an_activation_moves_only_if_nothing_else_sees_its_input():
    assert [feeds_only_its_activation(Mlp(change)) for change in (None, "clamps", "reuses")] == [True, False, False]


class SomeRMSNorm(torch.nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.eps, self.weight = change, 1e-5, torch.nn.Parameter(torch.zeros(256))

    def forward(self, x, residual=None):
        total = x if residual is None else residual.add_(x * (1 + (self.change == "scales x")))
        rows = total.float().view(len(x), 1 + (self.change == "in groups"), -1)
        rows = rows - rows.mean(-1, keepdim=True) * (self.change == "centres")
        y = rows * (rows.square().mean(-1, keepdim=True) + self.eps * (self.change != "ignores eps")).rsqrt()
        y = (y.flatten(1) * (self.weight.float() + (self.change == "adds 1"))).to(x.dtype)
        return y if residual is None else (y, total)


@pytest.mark.parametrize("change", [None, "adds 1", "scales x", "in groups", "centres", "ignores eps"])
def test_a_norm_of_a_models_own_class_is_known_by_its_results(change):
    found = norm_by_trial(SomeRMSNorm(change), torch.bfloat16, torch.device("cpu"))
    assert found == {None: (1e-5, 0), "adds 1": (1e-5, 1)}.get(change)
