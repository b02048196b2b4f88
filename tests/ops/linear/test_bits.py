"""A row's bits do not depend on its company."""

import pytest
import torch

import nvrtc_kernels as nk
from tests.support.oracle import random_weight

pytestmark = pytest.mark.gpu
LAYERS = [
    (5120, 17408, "nvfp4"),
    (4096, 4096, "nvfp4"),
    (4640, 4096, "fp8"),
    (1352, 672, "fp8_block"),
    (1352, 672, "mxfp4"),
    (7168, 16384, "int4_g128_zp"),
    (4096, 4096, "int4_g32"),
    (1352, 672, "int8_row"),
]


@pytest.mark.parametrize(("n", "k", "format"), LAYERS)
def test_up_to_32_rows_in_any_position_on_every_run(n, k, format, dtype):
    w = random_weight(n, k, format, "cuda").pack(dtype)
    x = torch.randn(32, k, dtype=dtype, device="cuda")
    alone = torch.stack([nk.linear(row, w) for row in x])
    for m in list(range(1, 33)) * 3:
        picked = torch.randperm(32, device="cuda")[:m]
        assert torch.equal(nk.linear(x[picked], w), alone[picked])


@pytest.mark.parametrize(("n", "k", "format"), LAYERS)
def test_batch_invariant_at_every_size(n, k, format, dtype):
    w = random_weight(n, k, format, "cuda").pack(dtype)
    x = torch.randn(32, k, dtype=dtype, device="cuda")
    alone = torch.stack([nk.linear(row, w) for row in x])
    for m in (1, 9, 17, 18, 32, 33, 100, 1500):
        picked = torch.randint(0, 32, (m,), device="cuda")
        assert torch.equal(nk.linear(x[picked], w, batch_invariant=True), alone[picked])


def test_many_rows_give_the_same_bits_on_every_run(dtype):
    w = random_weight(4096, 4096, "nvfp4", "cuda").pack(dtype)
    for m in (24, 200, 3000):
        x = torch.randn(m, 4096, dtype=dtype, device="cuda")
        first = nk.linear(x, w)
        assert all(torch.equal(nk.linear(x, w), first) for _ in range(20))
