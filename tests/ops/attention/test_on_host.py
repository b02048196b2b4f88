"""The attention kernels' own source, run on the CPU through the real runner. Tiles are tiny, and lengths ragged."""

import contextlib

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.attention import launch, merge, op, runner
from nvrtc_kernels.ops.attention.append import op as append
from nvrtc_kernels.ops.attention.append.runner import append_kernel, launch_append
from nvrtc_kernels.ops.attention.problem import AttentionProblem
from nvrtc_kernels.ops.attention.space import AttentionSpace
from nvrtc_kernels.ops.attention.tilings import Latent, Mma, Wgmma
from tests.support.attention_oracle import Case, SparseCase
from tests.support.host_harness import KernelFault, host_gpu

STREAM = {"split": True, "stream": True}
FP16 = {"dtype": torch.float16}
# Each kernel is built once, and runs under every mask.
MASKS = [{"causal": True}, {}, {"window_size": (21, 3), "softmax_scale": -0.2}, {"causal": True, "attention_chunk": 24}]
PREFILL, DECODE = ([37, 0, 1, 20, 5], [50, 9, 0, 17, 70]), ([1, 2, 0, 1, 9], [210, 33, 5, 0, 75])
LATENT = {"heads": (40, 1), "dims": (16, 128), "absorbed": True}
CASES = {
    "turing-prefill": ("sm_75", Mma(2, 1, 1, 1, 16, 2, 1, True), PREFILL, {"dims": (40, 24), "layout": 3, **FP16}),
    "ampere-prefill": ("sm_80", Mma(2, 2, 1, 1, 32, 2, 1, False, soft_exp=2), PREFILL, {"heads": (6, 2), "spread": 4}),
    "decode": (
        "sm_80",
        Mma(1, 1, 2, 1, 32, 3, 5, True, **STREAM),
        DECODE,
        {"dims": (32, 32), "layout": 1, "sinks": torch.bfloat16, "options": {"ver": 3}},
    ),
    "fp8-decode": (
        "sm_90a",
        Mma(1, 1, 2, 2, 32, 2, 3, True, **STREAM),
        DECODE,
        {"dims": (48, 80), "layout": "cache", "fp8": True, "options": {"softcap": 3.0}},
    ),
    "absorbed": (
        "sm_86",
        Mma(1, 1, 1, 4, 16, 2, 9, True, **STREAM),
        ([1, 2], [150, 20]),
        {"heads": (32, 1), "dims": (16, 128), "layout": 48, "absorbed": True, **FP16},
    ),
    "wide": ("sm_80", Mma(1, 2, 1, 4, 16, 2, 1, False), ([9, 1], [20, 3]), {"heads": (2, 1), "dims": (504, 264)}),
    "tma": ("sm_90a", Wgmma(2, 16), PREFILL, {"heads": (10, 2), "dims": (72, 24), "sinks": torch.float32}),
    "paged-tma": ("sm_90a", Wgmma(3, 32, 3), PREFILL, {"dims": (16, 72), "layout": 8, "spread": 4, **FP16}),
    "gather": ("sm_90a", Wgmma(2, 112, split=True), DECODE, {"heads": (3, 1), "dims": (24, 16), "layout": 1}),
    "fp8-gather": ("sm_90a", Wgmma(2, 16), PREFILL, {"dims": (144, 16), "layout": 1, "fp8": True}),
    "fp8-tma": ("sm_90a", Wgmma(2, 16, 3, True), DECODE, {"dims": (48, 240), "layout": 48, "fp8": True, "fp8_q": True}),
    "split": (
        "sm_80",
        Mma(2, 1, 1, 1, 16, 2, 3, True, True),
        DECODE,
        {"heads": (6, 1), "dims": (16, 40), "layout": 16},
    ),
    "latent": ("sm_90a", Latent(16, split=True), ([1, 2, 0], [150, 20, 3]), LATENT | {"layout": 16, "spread": 4}),
    "fp8-latent": ("sm_90a", Latent(16), ([3, 1], [40, 0]), LATENT | {"layout": 1, "fp8": True, **FP16}),
}


def forget_kernels():
    runner._calls.clear()
    for remembered in (runner._target, runner._is_admitted, runner._tuned, runner._load, merge.merge_kernel):
        remembered.cache_clear()
    append_kernel.cache_clear()


@contextlib.contextmanager
def on_host(arch, folder, tiling=None, **options):
    with host_gpu(arch, folder, **options), pytest.MonkeyPatch.context() as patch:
        patch.setattr(op, "run_on_any_device", runner.run)
        patch.setattr(append, "_append", launch_append)
        patch.setattr(merge, "_run", merge.launch_merge)
        patch.setattr(launch, "SECTION_BYTES", 8000)
        if tiling:
            patch.setattr(runner, "choose_tiling", lambda *_: tiling)
        try:
            yield
        finally:
            forget_kernels()


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_fp64(name, tmp_path):
    arch, tiling, lengths, features = CASES[name]
    with on_host(arch, tmp_path, tiling, sms=3):
        for mask in MASKS:
            Case(*lengths, **features | {"options": features.get("options", {}) | mask}).verify()
        if features.get("layout", "packed") == "packed":
            Case([45] * 2, [30] * 2, **features | {"layout": "dense", "options": {"causal": True}}).verify()
            Case([70], [70], **features | {"options": {"causal": True}}).verify()
        if tiling.split:  # too few keys to split, in a batch longer than a warp
            Case([1] * 35, [i % 7 for i in range(35)], **features).verify()


@pytest.mark.parametrize(
    ("arch", "tiling", "features"),
    [
        ("sm_90a", Latent(16, split=True), {"heads": (72, 1), "dims": (16, 128), "layout": 3, "counted": True}),
        ("sm_90a", Latent(16), {"heads": (4, 1), "layout": "packed", "scaled": True}),
        ("sm_80", Mma(1, 1, 1, 4, 16, 2, 3, True, **STREAM), {"heads": (8, 1), "layout": 16, "scaled": True}),
        ("sm_80", Mma(1, 2, 1, 4, 16, 2, 3, False, True), {"heads": (80, 2), "dims": (16, 64), "counted": True}),
    ],
    ids=["latent", "scaled latent", "scaled decode", "portable"],
)
def test_sparse_kernel_matches_fp64(arch, tiling, features, tmp_path):
    with on_host(arch, tmp_path, tiling, sms=5):
        SparseCase([2, 0, 1], [50, 9, 0], **features, options={"causal": True}).verify()
        SparseCase([1], [300], **features, top_k=130).verify()


@pytest.mark.parametrize("most_joined", [0, 10**6], ids=["combine kernel", "one launch"])
def test_a_decode_of_many_splits_is_joined(most_joined, tmp_path, monkeypatch):
    """The first call finds junk before its PDL wait, and the second the true lengths."""
    monkeypatch.setattr(launch, "MOST_JOINED_VALUES", most_joined)
    case = Case([1, 1, 1], [30, 2600, 170], (2, 1), (16, 24), 16, sinks=torch.float32)
    with on_host("sm_90a", tmp_path, Mma(1, 1, 2, 1, 32, 2, 40, True, **STREAM), sms=1):
        function, tensors, given = case.arguments()
        first, second = (function(*tensors, **given) for _ in range(2))
    case.check(first)
    assert torch.equal(first, second)


@pytest.mark.parametrize(("arch", "tiling"), [("sm_90a", Wgmma(2, 16, split=True)), CASES["split"][:2]])
def test_only_the_tail_of_an_even_batch_is_split(arch, tiling, tmp_path):
    """Without the join, only the last wave's rows stay unwritten."""
    batch = 3 * tiling.ctas_per_sm + 1
    case = Case([2] * batch, [300] * batch, (2, 1), (16, 16), 16, options={"causal": True})
    with on_host(arch, tmp_path, tiling, sms=3):
        case.verify()
    with on_host(arch, tmp_path, tiling, sms=3, edit=lambda source: source.replace("slot < split_tiles", "false")):
        assert case.run()[0].isnan().flatten(1).any(1).tolist() == [False] * (2 * batch - 2) + [True] * 2


@pytest.mark.parametrize("hint", [None, 1, 40])
def test_a_mixed_batch_is_divided_between_two_kernels(hint, tmp_path, monkeypatch):
    tilings = {"decode": Mma(1, 1, 2, 1, 32, 2, 2, True, **STREAM), "split": Wgmma(2, 16, split=True)}
    lengths = [1] * 33 + [8, 9, 0, 40], [i % 5 for i in range(32)] + [700, 90, 600, 9, 40]
    case = Case(*lengths, (2, 1), (16, 16), 16, options={"causal": True})
    with on_host("sm_90a", tmp_path, sms=3):
        monkeypatch.setattr(runner, "choose_tiling", lambda _, __, band, *rest: tilings.get(band.split()[0]))
        case.verify(max_seqlen_q=hint)
        (call,) = runner._calls.values()
    kernels = [each.kernel.program.name for each in call.launches]
    assert kernels == ["attention_mma", "attention_wgmma"][: 1 if hint == 1 else 2]


@pytest.mark.parametrize("tiling", [Mma(1, 1, 2, 1, 32, 2, 2, True, **STREAM), Wgmma(2, 32)], ids=["mma", "wgmma"])
def test_scores_up_to_the_stated_limit_pick_their_largest_key(tiling, tmp_path):
    """fp16 is the harder case, since its probabilities overflow first."""
    q, k, v = torch.randn(1, 16, 1, 32), *torch.randn(2, 1, 200, 1, 32)
    size = (5e7 * 32**0.5 / (q[0, :, 0] @ k[0, :, 0].T).abs().max()).sqrt()
    q, k, v = (size * q).half(), (size * k).half(), v.half()
    with on_host("sm_90a", tmp_path, tiling):
        out = nk.flash_attn_func(q, k, v, out=torch.full_like(q, torch.nan))
    torch.testing.assert_close(out, v[:, (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(1)], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("band", ["decode of 16 rows", "decode of 32 rows"])
def test_the_smallest_tiling_that_tuning_may_choose_matches_fp64(band, tmp_path):
    space = AttentionSpace(AttentionProblem(4, 1, 32, 32, page_size=16), gpu_target("a100"))
    with on_host("sm_80", tmp_path, min(space.candidates(band), key=lambda tiling: (tiling.warps, tiling.keys))):
        Case(*DECODE, heads=(4, 1), dims=(32, 32), layout=16).verify()


def test_strides_past_the_kernels_reach_are_refused(tmp_path):
    q, table = torch.empty(2, 1, 8, 64, dtype=torch.float16, device="meta"), torch.empty(2, 1, device="meta").int()
    for cache, pages, cause in [
        (q.new_empty_strided(q.shape, (2**30, 512, 64, 1)), table, "pages or tokens lie 2147483648 bytes apart"),
        (q, table.new_empty_strided((2, 1), (2**32, 1)), "page_table spans"),
    ]:
        with on_host("sm_80", tmp_path), pytest.raises(nk.UnsupportedError, match=cause):
            nk.flash_attn_with_kvcache(q, cache, cache, page_table=pages)


def test_merge_kernel_matches_the_reference(tmp_path):
    parts = torch.randn(2, 5, 3, 32).bfloat16()[..., :24]
    lses = (4 * torch.randn(2, 3, 5)).mT
    lses[0, :2], lses[1, 1:3], parts[0, :2] = torch.inf, -torch.inf, torch.nan
    expected = merge.merge_state(parts[0], lses[0], parts[1], lses[1])
    with on_host("sm_80", tmp_path):
        torch.testing.assert_close(merge.merge_state(parts[0], lses[0], parts[1], lses[1], parts[0]), expected)


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("pass < work.sequence.k_length", "pass <= work.sequence.k_length", "upstream rule"),
        ("position - op.left, 0", "position - op.left - 1, 0", "upstream rule"),
        ("__syncthreads();  // this stage", "// this stage", "upstream rule"),
    ],
    ids=["junk past the end", "window too wide", "missing barrier"],
)
def test_a_planted_fault_is_caught(right, wrong, symptom, tmp_path):
    def plant(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    case = Case([40], [40], dims=(16, 16), layout="cache", options={"window_size": (9, -1)})
    tiling = Mma(2, 1, 1, 1, 16, 2, 1, True)
    with on_host("sm_80", tmp_path, tiling, edit=plant), pytest.raises((KernelFault, AssertionError), match=symptom):
        case.verify()
