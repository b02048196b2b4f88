"""DeepSeek's attention: dense latent decode with many heads, and chosen keys. On a GPU these test the kernels."""

from itertools import product

import pytest
import torch

import nvrtc_kernels as nk
from tests.support.attention_oracle import Case, SparseCase


@pytest.fixture
def bf16(dtype):
    if dtype != torch.bfloat16:
        pytest.skip("Turing has no sparse kernel")
    return dtype


@pytest.mark.parametrize(
    ("heads", "layout", "fp8"), [(32, 64, False), (128, 1, False), (64, 16, True), (48, 1, True), (128, "cache", False)]
)
def test_many_heads_with_up_to_four_queries(heads, layout, fp8, device, dtype):
    for queries, ver in ((1, 4), (2, 4), (4, 4), (3, 3)):
        lengths, options = ([queries] * 5, [1500, 4, 0, 64, 129]), {"causal": True, "ver": ver}
        Case(*lengths, (heads, 1), (64, 512), layout, dtype, device, options, fp8=fp8, absorbed=True, spread=3).verify()


@pytest.mark.parametrize(
    ("heads", "layout", "scaled"),
    [(128, "packed", False), (128, 64, True), (64, 1, False), (16, 64, True), (24, "cache", False), (72, 16, True)],
)
def test_chosen_keys(heads, layout, scaled, device, bf16):
    batches = [(([1, 2, 0, 1], [900, 70, 5, 0]), 700), (([37, 3], [150, 3]), 65), (([2], [9]), 1)]
    for (lengths, top_k), num_splits in product(batches, (0, 1)):
        options = {"causal": top_k == 65, "num_splits": num_splits}
        features = {"top_k": top_k, "scaled": scaled, "counted": heads != 128, "sinks": bf16 if heads == 64 else None}
        SparseCase(*lengths, (heads, 1), layout=layout, device=device, options=options, **features).verify()


def test_a_row_with_no_keys_is_zero_and_a_repeated_key_counts_twice(device, bf16):
    q, cache = torch.zeros(1, 3, 64, 576, dtype=bf16, device=device), torch.ones(1, 4, 1, 576, device=device).to(bf16)
    cache[0, 1], cache[0, 2:] = 4, torch.nan
    chosen = torch.tensor([[[-1, 4, -7], [0, 1, 0], [1, 2**31 - 1, -1]]], dtype=torch.int32, device=device)
    given = {"qv": q[..., :512], "gather_kv_indices": chosen, "return_softmax_lse": True}
    out, lse = nk.flash_attn_func(q[..., 512:], cache[..., 512:], cache[..., :512], **given)
    assert torch.equal(out, torch.tensor([0, 2, 4]).to(out).view(1, 3, 1, 1).expand_as(out))
    torch.testing.assert_close(lse, torch.tensor([0, 3, 1]).to(lse).log().expand_as(lse))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "scaled"), [(128, False), (128, True), (16, True)])
def test_a_graph_replays_with_other_indices_and_lengths(heads, scaled, bf16):
    case = SparseCase(
        [2, 1], [3000, 500], (heads, 1), layout=64, device="cuda", top_k=1024, scaled=scaled, counted=True
    )
    function, tensors, given = case.arguments()
    function(*tensors, **given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = function(*tensors, **given, return_softmax_lse=True)
    for _ in range(3):
        case.choose()
        _, fresh, now = case.arguments()
        for old, new in zip((*tensors, *given.values()), (*fresh, *now.values()), strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)
        graph.replay()
        case.check(out, lse)
    given["cache_seqlens"].zero_(), graph.replay()
    assert not out.any() and lse.isneginf().all()


@pytest.mark.gpu
def test_a_graph_replays_dense_latent_decode_with_other_lengths(dtype):
    case = Case([2] * 3, [9000, 700, 64], (128, 1), (64, 512), 64, dtype, "cuda", {"causal": True}, absorbed=True)
    function, tensors, given = case.arguments()
    function(*tensors, **given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = function(*tensors, **given, return_softmax_lse=True)
    keys = case.kv
    for used in ([9000, 2, 0], [65, 700, 64], [0, 0, 0]):
        given["cache_seqlens"].copy_(case.ints(used)), out.fill_(torch.nan), graph.replay()
        case.k_lengths, case.kv = used, [own[:length] for own, length in zip(keys, used, strict=True)]
        case.check(out, lse)


def test_torch_compile_takes_chosen_keys(device, bf16):
    case = SparseCase([3, 1], [50, 9], (16, 1), layout=16, device=device, counted=True)
    function, tensors, given = case.arguments()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    case.check(compiled(*tensors, **given))
    case.check(compiled(*tensors, **given, out=torch.full_like(given["qv"], torch.nan)))


def test_bad_sparse_arguments_are_named():
    function, tensors, given = SparseCase([2], [9], (4, 1), layout=16, scaled=True).arguments()
    chosen, scales = given["gather_kv_indices"], given["v_descale"]
    for change, error, message in [
        ({"gather_kv_indices": chosen.long()}, TypeError, "gather_kv_indices must have dtype"),
        ({"gather_kv_indices": chosen[:1]}, ValueError, "gather_kv_indices must have shape"),
        ({"gather_kv_indices": chosen[0, 0]}, ValueError, "gather_kv_indices must have shape"),
        ({"gather_kv_indices": None}, nk.UnsupportedError, "v_descale for each key needs gather_kv_indices"),
        ({"gather_kv_indices": None, "gather_kv_valid_length": chosen[:, 0]}, ValueError, "needs gather_kv_indices"),
        ({"gather_kv_valid_length": chosen}, ValueError, "gather_kv_valid_length must have shape"),
        ({"v_descale": scales[..., :1]}, ValueError, "v_descale must have shape"),
        ({"v_descale": None}, TypeError, "v must have dtype"),
        ({"qv": None}, nk.UnsupportedError, "needs the absorbed form"),
        ({"cache_leftpad": chosen[0, :1]}, nk.UnsupportedError, "does not go with"),
    ]:
        with pytest.raises(error, match=message):
            function(*tensors, **given | change)
