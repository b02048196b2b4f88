"""nk.moe's biases, limit and activations, on the CPU reference and on the GPU."""

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.driver import current_target
from tests.ops.moe.test_results import TOKENS, inputs, run_and_check
from tests.support.oracle import k_for, random_experts

NARROW = "x's dtype"
LAYERS = [
    # format, activation, limit, the dtypes of the two biases
    ("mxfp4", "swiglu_oai", 0.75, (NARROW, NARROW)),
    ("nvfp4", "geglu", None, (None, None)),
    ("fp8_block", "swiglu", 0.5, (torch.float32, None)),
    ("int4_g128_zp", "swiglu_oai", None, (None, torch.float32)),
    ("fp8", "relu2", None, (NARROW, torch.float32)),
]


def make(format, activation, limit, biases, dtype, device, experts=8, sizes=(352, 672)):
    hidden, width = (k_for(format, size) for size in (sizes if device == "cuda" else (96, 160)))
    biases = [dtype if each == NARROW else each for each in biases]
    return random_experts(experts, hidden, width, format, activation, device, limit=limit, biases=biases)


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: "-".join(case[:2]))
def test_matches_fp64(case, dtype, device):
    layer = make(*case, dtype, device)
    packed = layer.pack(dtype)
    for tokens in TOKENS if device == "cuda" else (1, 30):
        run_and_check(layer, packed, *inputs(tokens, 2, packed[1], absent=0.1))


@pytest.mark.gpu
def test_gpt_oss_s_layer(dtype):
    layer = make(*LAYERS[0], dtype, "cuda", 4, (2880, 2880))
    packed = layer.pack(dtype)
    for tokens in (1, 16, 64, 1024):
        run_and_check(layer, packed, *inputs(tokens, 4, packed[1]))


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_with_fp8_activations(format, dtype, device):
    if device == "cuda" and not current_target().has.fp8_mma:
        pytest.skip("needs FP8 MMAs")
    layer = make(format, "swiglu_oai", 1.5, (NARROW, torch.float32), dtype, device, 3)
    packed = layer.pack(dtype, input_format="fp8")
    x, ids, weights = inputs(220, 2, packed[1], absent=0.1)
    layer.check_fp8(nk.moe(x, *packed, ids, weights, **layer.options), x, ids, weights)


def test_a_limit_hides_no_nan(dtype, device):
    layer = make(*LAYERS[0], dtype, device)
    packed = layer.pack(dtype)
    x, ids, weights = inputs(5, 2, packed[1])
    x[3, 7] = torch.nan
    assert nk.moe(x, *packed, ids, weights, **layer.options).isnan().any(1).tolist() == [i == 3 for i in range(5)]


def test_a_compiled_call_and_strided_biases_give_the_same_bits(dtype, device):
    layer = make(*LAYERS[0], dtype, device)
    packed = layer.pack(dtype)
    x, ids, weights = inputs(5, 2, packed[1])
    wanted = run_and_check(layer, packed, x, ids, weights)
    options = layer.options | {"up_bias": layer.up_bias.T.contiguous().T}
    call = torch.compile(lambda x, out: nk.moe(x, *packed, ids, weights, out=out, **options), backend="aot_eager")
    for out in (None, torch.full_like(x, torch.nan)):
        assert torch.equal(call(x, out), wanted)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"limit": 0}, ValueError, "None clamps nothing"),
        ({"limit": float("nan")}, ValueError, "limit must lie between"),
        ({"limit": "7"}, TypeError, "limit must be a number"),
        ({"activation": "geglu"}, ValueError, "only swiglu and swiglu_oai take one"),
        ({"up_bias": torch.zeros(8, 160)}, ValueError, r"up_bias must have shape \[8, 320\]"),
        ({"down_bias": torch.zeros(8, 96).double()}, TypeError, "down_bias must have dtype"),
    ],
)
def test_bad_terms_are_refused_by_name(change, error, cause):
    layer = make(*LAYERS[0], torch.bfloat16, "cpu")
    packed = layer.pack()
    x, ids, weights = inputs(5, 2, packed[1])
    with pytest.raises(error, match=cause):
        nk.moe(x, *packed, ids, weights, **layer.options | change)
