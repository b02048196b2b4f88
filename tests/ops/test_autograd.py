"""No op lets autograd give a wrong gradient, and none changes under autocast."""

import pytest
import torch

import nvrtc_kernels as nk
from tests.support.oracle import FORMATS, pack, random_experts, random_routes, random_weight


def make_op(name, device):
    """A function of a [4, 64] input and of `out`."""
    half = torch.float16
    if name == "linear":
        w = random_weight(64, 64, "nvfp4", device).pack(half)
        return lambda x, out=None: nk.linear(x, w, out=out)
    if name == "moe":
        stacks, routes = random_experts(2, 64, 64, "nvfp4", "swiglu", device).pack(half), random_routes(4, 2, 2, device)
        return lambda x, out=None: nk.moe(x, *stacks, *routes, out=out)
    if name == "mm_fp4":
        b, scales = nk.fp4_quantize(torch.randn(64, 64, dtype=half, device=device))
        return lambda x, out=None: nk.mm_fp4(
            (a := nk.fp4_quantize(x))[0], b.T, a[1], scales, None, half, out, skip_check=True
        )
    other, lse = torch.randn(4, 1, 64, dtype=half, device=device), torch.randn(4, 1, device=device)
    if name == "merge_state":
        return lambda x, out=None: nk.merge_state(x[:, None], lse, other, lse, out if out is None else out[:, None])[0][
            :, 0
        ]

    def attend(x, out=None):
        into = None if out is None else out[None, :, None]
        return nk.flash_attn_func(other[None], other[None], x[None, :, None], out=into)[0, :, 0]

    return attend


DIFFERENTIABLE = ["linear", "moe", "attention", "merge_state"]


@pytest.mark.parametrize(("name", "compiled"), [*((name, False) for name in DIFFERENTIABLE), ("linear", True)])
def test_forward_works_with_requires_grad_and_backward_raises(name, compiled, device):
    op, x = make_op(name, device), torch.randn(4, 64, dtype=torch.float16, device=device)
    expected = op(x) + x

    def block(x):
        return op(x) + x

    y = (torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block)(x.requires_grad_())
    assert torch.equal(y, expected)
    with pytest.raises(nk.UnsupportedError, match="no backward pass"):
        y.sum().backward()
    with torch.no_grad():
        assert not op(x).requires_grad


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "mm_fp4"])
def test_autograd_sees_that_out_was_written(name, device):
    op, (x, out, factor) = make_op(name, device), [torch.randn(4, 64, device=device).half() for _ in range(3)]
    loss = (out * factor.requires_grad_()).sum()
    op(x, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(op(x, torch.empty_like(x)), out)


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "mm_fp4"])
def test_an_op_gives_the_same_bits_under_autocast(name, device):
    op, x = make_op(name, device), torch.randn(4, 64, dtype=torch.float16, device=device)
    expected = op(x)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(op(x), expected)


@pytest.mark.parametrize("format", FORMATS[:7])
def test_weights_get_the_same_bytes_under_autocast(format, device):
    def through_everything():
        fused = nk.fuse_shards([nk.quantize(dense, format)] * 2, format)
        return nk.dequantize(pack(nk.cut_shard(fused, format, dim=2, rank=1, ranks=2), format))

    dense = torch.randn(2, 128, 512, dtype=torch.float16, device=device)
    expected = through_everything()
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(through_everything(), expected)
