"""The plugin takes an attention block only if it does exactly the usual."""

import pytest
import torch

from nvrtc_kernels.integrations.engines.attention_block import is_usual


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
