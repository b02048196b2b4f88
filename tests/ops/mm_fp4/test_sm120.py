"""The SM120 kernels' unchanged bodies on Hopper, with a stand-in for their one missing instruction."""

import contextlib
import warnings

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit import gate
from nvrtc_kernels.jit.launch import Kernel
from nvrtc_kernels.ops.mm_fp4.runner import quantizer_for, runner_for
from tests.support.fp4_oracle import arguments, captured, product, quantized, random_alpha, random_operand
from tests.support.hopper_harness import blackwell_gpu
from tests.support.oracle import assert_rounded, poisoned, random_weight

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def sm120(**options):
    """Gives the names of the kernels that are launched."""
    launched, launch = set(), Kernel.launch
    with blackwell_gpu("sm_120a", 188, **options), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Kernel, "launch", lambda kernel, *rest: launched.add(kernel.program.name) or launch(kernel, *rest)
        )
        try:
            runner_for.cache_clear(), quantizer_for.cache_clear()
            yield launched
        finally:
            runner_for.cache_clear(), quantizer_for.cache_clear()


@pytest.mark.parametrize(("n", "k"), [(34816, 5120), (5120, 17408), (248320, 5120), (4641, 4112)])
def test_graph_replays_match_fp64_with_the_same_bits_for_any_rows(n, k):
    a, b, alpha = random_operand(16, k, "cuda"), random_operand(n, k, "cuda"), random_alpha(k, device="cuda")
    exact, results = product(a, b, alpha), {}
    with sm120() as launched:
        for m in (1, 9, 16):
            given, out = arguments(a[:m], b), poisoned(m, n, dtype=torch.bfloat16, device="cuda")
            graph, _ = captured(lambda given=given, out=out: nk.mm_fp4(*given, alpha, out=out))
            results[m] = nk.mm_fp4(*given, alpha)
            assert_rounded(results[m], exact[:m])
            for _ in range(2):
                out.fill_(torch.nan)
                graph.replay()
                assert torch.equal(out, results[m])
    assert launched == {"mm_fp4_native"}
    assert torch.equal(results[1], results[16][:1]) and torch.equal(results[9], results[16][:9])


@pytest.mark.parametrize(("n", "k", "m"), [(4096, 4096, 512), (4641, 1392, 1153), (24000, 80, 101), (100, 2064, 20000)])
def test_the_tiled_kernel_matches_fp64_in_a_graph(n, k, m):
    a, b, alpha = random_operand(m, k, "cuda"), random_operand(n, k, "cuda"), random_alpha(k, m, "cuda")
    given, canvas = arguments(a, b), poisoned(m + 1, n + 3, dtype=torch.bfloat16, device="cuda")
    with sm120() as launched:
        graph, _ = captured(lambda: nk.mm_fp4(*given, alpha, out=canvas[:m, :n]))
        canvas.fill_(torch.nan)
        graph.replay()
    assert launched == {"mm_fp4_tiled"} and canvas[m].isnan().all() and canvas[:, n:].isnan().all()
    assert_rounded(canvas[:m, :n], product(a, b, alpha))


def test_linear_with_many_rows():
    stored, bias = random_weight(4641, 688, "nvfp4", "cuda"), torch.randn(4641, device="cuda")
    w = nk.pack_weight(*stored.tensors, dtype=torch.float16, input_scale=2.0**-9)
    x = torch.randn(1100, 688, dtype=torch.float16, device="cuda")
    exact = stored.linear(quantized(x, 512).exact() / 512, bias)
    with sm120() as launched:
        assert nk.explain_linear(4641, 688, input_scale=True).kernel == "mm_fp4_native"
        assert_rounded(nk.linear(x, w, bias), exact)
        invariant = nk.linear(x, w, bias, batch_invariant=True)
        assert_rounded(invariant, exact)
        assert all(torch.equal(nk.linear(x[-m:], w, bias), invariant[-m:]) for m in (1, 16, 29))
    assert launched == {"fp4_quantize", "mm_fp4_native", "mm_fp4_tiled"}


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("multiply_tile<1>(", "multiply_tile<0>("), ("mma_fp4<kSelectA, kTokenTile>", "mma_fp4<kSelectA, 0>")],
    ids=["weights", "tokens"],
)
def test_a_wrong_scale_selector_is_caught(right, wrong):
    def plant(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    a, b, alpha = random_operand(16, 5120, "cuda"), random_operand(34816, 5120, "cuda"), random_alpha(5120, 1, "cuda")
    with sm120(edit=plant):
        y = nk.mm_fp4(*arguments(a, b), alpha)
    with pytest.raises(AssertionError, match="largest error"):
        assert_rounded(y, product(a, b, alpha))


def test_until_it_is_validated_calls_take_the_portable_path_and_say_so_once(empty_cache, monkeypatch):
    monkeypatch.setattr(gate, "_announced", set())
    a, b, alpha = random_operand(9, 672, "cuda"), random_operand(672, 672, "cuda"), random_alpha(672, 1, "cuda")
    with sm120(unvalidated=False) as launched, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for dtype in (torch.bfloat16, torch.float16):
            assert_rounded(nk.mm_fp4(*arguments(a, b), alpha, dtype), product(a, b, alpha))
    assert launched == {"mm_fp4_skinny"} and sum("doctor --validate" in str(each.message) for each in said) == 1
