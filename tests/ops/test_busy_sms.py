"""Results keep their bits while another stream's kernel delays every read of shared memory.

A copy that refills a stage too early then overtakes the reads, which on an idle GPU it seldom does.
"""

from functools import partial

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.driver import current_target
from tests.support.attention_oracle import Case
from tests.support.fp4_oracle import arguments, product, random_alpha, random_operand
from tests.support.oracle import (
    assert_fp8_sums,
    assert_rounded,
    poisoned,
    random_experts,
    random_routes,
    random_weight,
)

pytestmark = pytest.mark.gpu
CALLS = 50
FLOOD = """
extern "C" __global__ void ${ name }(int* sink) {
  extern __shared__ int words[];
  int sum = 0;
  for (int i = 0; i < 160000; i++) sum ^= ((volatile int*)words)[threadIdx.x % 32 * 32];  // all in one bank
  *sink = sum;
}
"""
# With less shared memory, the driver would give the rest to L1, and leave no room for the kernel under test.
flood = nk.CustomKernel("flood", FLOOD, {"sink": nk.TensorArg(torch.int32, writes=True)}, shared_bytes=30_000)


def steady_result(call, shape, dtype):
    """What `call(out=...)` gives, both alone and beside the flood."""
    alone, *crowded = poisoned(1 + CALLS, *shape, dtype=dtype, device="cuda")
    sink, graph = torch.empty(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    call(out=alone)
    with torch.cuda.graph(graph):
        for out in crowded:
            call(out=out)
    with torch.cuda.stream(torch.cuda.Stream()):
        flood(sink, grid=torch.cuda.get_device_properties().multi_processor_count)
    graph.replay()
    torch.cuda.synchronize()
    differing = sum(not torch.equal(out, alone) for out in crowded)
    assert not differing, f"{differing} of {CALLS} calls differ"
    return alone


@pytest.mark.parametrize(
    ("n", "k", "format"), [(24576, 4096, "fp8_block"), (4096, 14336, "nvfp4"), (8704, 10624, "int4_g128")]
)
def test_linear(n, k, format, dtype):
    stored = random_weight(n, k, format, "cuda")
    w = stored.pack(dtype)
    for m in (8, 16, 32, 64):
        x = torch.randn(m, k, dtype=dtype, device="cuda")
        stored.check(steady_result(partial(nk.linear, x, w), (m, n), dtype), x)


def test_linear_with_fp8_activations(dtype):
    if not current_target().has.fp8_mma:
        pytest.skip("needs FP8 MMAs")
    stored, x = random_weight(12288, 4096, "fp8_block", "cuda"), torch.randn(48, 4096, dtype=dtype, device="cuda")
    y = steady_result(partial(nk.linear, x, stored.pack(dtype, input_format="fp8")), (48, 12288), dtype)
    assert_fp8_sums(y, stored.linear_fp8(x))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_experts(format, dtype):
    layer = random_experts(16, 2048, 768, format, "swiglu", "cuda")
    packed = layer.pack(dtype)
    for tokens in (1, 16, 300):
        x, routes = torch.randn(tokens, 2048, dtype=dtype, device="cuda"), random_routes(tokens, 4, 16, "cuda")
        layer.check(steady_result(partial(nk.moe, x, *packed, *routes, **layer.options), x.shape, dtype), x, *routes)


@pytest.mark.parametrize("m", [1, 16, 200])
def test_mm_fp4(m, dtype):
    a, b, alpha = random_operand(m, 4096, "cuda"), random_operand(4096, 4096, "cuda"), random_alpha(4096, device="cuda")
    y = steady_result(partial(nk.mm_fp4, *arguments(a, b), alpha, dtype), (m, 4096), dtype)
    assert_rounded(y, product(a, b, alpha))


@pytest.mark.parametrize("fp8", [False, True], ids=["16 bits", "fp8"])
@pytest.mark.parametrize("queries", [1, 300])
def test_attention(queries, fp8, dtype):
    case = Case([queries] * 3, [3000, 700, 1500], (8, 2), (64, 64), 16, dtype, "cuda", {"causal": True}, fp8=fp8)
    function, tensors, given = case.arguments()
    case.check(steady_result(partial(function, *tensors, **given), tensors[0].shape, dtype))
