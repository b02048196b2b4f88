"""FlashMLA's calls, as the engines make them, on our attention."""

import pytest
import torch

from nvrtc_kernels.integrations.engines import flash_mla, policy
from nvrtc_kernels.integrations.engines.engine import Engine
from tests.support.attention_oracle import FP8, Case, SparseCase


@pytest.fixture
def call(monkeypatch, dtype):
    if dtype != torch.bfloat16:
        pytest.skip("Turing has no sparse kernel")
    monkeypatch.setattr(policy, "capability", lambda: 90)
    engine = Engine("engine", (), lambda: False)
    return lambda ours, *tensors, **given: flash_mla.take(
        engine, ours, lambda *_, **__: engine._said, *tensors, **given
    )


def dense_call(case):
    _, (q, k, v), given = case.arguments()
    queries = torch.cat([given["qv"], q], -1).unflatten(0, (len(case.q), -1))
    return {"q": queries, "k_cache": torch.cat([v, k], -1), "block_table": given["page_table"], "head_dim_v": 512} | {
        "cache_seqlens": given["cache_seqlens"],
        "tile_scheduler_metadata": object(),
        "causal": True,
    }


def sparse_call(case):
    """The case has one sequence, whose keys are the whole cache."""
    (q,), (rows,) = case.q, case.stored_rows()
    rows = rows.view(torch.uint8) if case.scaled else rows.roll(-64, -1)
    return q.roll(-64, -1), rows, case.chosen[0][:, None]


def test_dense_decode(call, device):
    case = Case([2, 2], [200, 70], (32, 1), (64, 512), 64, device=device, options={"causal": True}, absorbed=True)
    out, lse = call(flash_mla.decode, **dense_call(case))
    case.check(out.flatten(0, 1), lse.transpose(0, 1).flatten(1))


def test_sparse_decode_over_rows_of_656_bytes(call, device):
    case = SparseCase([6], [128], (64, 1), device=device, options={"softmax_scale": 0.05}, scaled=True, counted=True)
    case.counts[0] = case.ints([3, 3, 40, 40, 0, 0])
    q, rows, chosen = sparse_call(case)
    tensors = q.unflatten(0, (3, 2)), rows.unflatten(0, (2, 64)), None, None, 512, object()
    given = {"is_fp8_kvcache": True, "indices": chosen.view(3, 2, -1), "topk_length": case.counts[0][::2]}
    out, lse = call(flash_mla.decode, *tensors, **given, softmax_scale=0.05, kv_format="V32")
    case.check(out.flatten(0, 1), lse.transpose(0, 1).flatten(1))


def test_sparse_prefill(call, device):
    case = SparseCase([5], [90], (64, 1), device=device, options={"softmax_scale": 0.05}, counted=True)
    out = case.junk(5, 64, 512, dtype=case.dtype)
    given = {"topk_length": case.counts[0], "attn_sink": None, "out": out}
    found, _, lse = call(flash_mla.sparse, *sparse_call(case), 0.05, **given)
    assert found.data_ptr() == out.data_ptr()
    case.check(found, lse.T)


def test_other_calls_go_to_the_engine_with_a_reason(call):
    q, rows, chosen = sparse_call(SparseCase([2], [128], (64, 1), scaled=True))
    dense = dense_call(Case([1], [9], (2, 1), (64, 512), 64, absorbed=True))
    pages = {"q": q[None], "indices": chosen, "causal": False, "k_cache": rows.view(4, 32, 1, -1)[::2]}
    for ours, tensors, given, reason in [
        (flash_mla.sparse, (q[:, :16], rows, chosen, 1.0), {}, "fewer than"),
        (flash_mla.sparse, (q[..., :512], rows, chosen, 1.0), {}, "its heads have"),
        (flash_mla.sparse, (q, rows[..., :584], chosen, 1.0), {}, "has rows of"),
        (flash_mla.sparse, (q, rows, chosen, 1.0), {"attn_sink": torch.zeros(64)}, "it sets attn_sink"),
        (flash_mla.decode, (), dense | {"k_cache": dense["k_cache"].to(FP8)}, "dense over an FP8 cache"),
        (flash_mla.decode, (), dense | {"kv_format": "V32_NO_ROPE"}, "it sets kv_format"),
        (flash_mla.decode, (), dense | pages, "gaps"),
    ]:
        assert any(reason in line for line in call(ours, *tensors, **given))
