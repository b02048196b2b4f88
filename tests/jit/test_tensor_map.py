"""Bit 85 of a tensor map lets Blackwell touch 128 KiB from its address, so a smaller tensor's map must not have it."""

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit import driver, tensor_map
from nvrtc_kernels.ops.attention import launch


def has_bit(encoded):
    return bool(encoded[10] & 0x20)


@pytest.mark.parametrize(("rows", "stride", "is_large"), [(1023, 64, False), (1024, 64, True), (512, 128, False)])
def test_only_that_bit_goes_and_only_below_128_kib(rows, stride, is_large, monkeypatch):
    monkeypatch.setattr(tensor_map, "encode", lambda *_: b"\xff" * 128)
    found = tensor_map.matrix_map.__wrapped__(0, 4096, rows, 64, stride, 8)
    assert has_bit(found) == is_large and found.count(0xFF) == 127 + is_large and found[10] | 0x20 == 0xFF


@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "is_large"), [(511, False), (512, True)])
def test_attention_goes_by_the_real_size_of_k_and_v(keys, is_large, monkeypatch):
    if not driver.current_target().has.tma:
        pytest.skip("needs TMA")
    maps, encode = [], tensor_map.encode

    def as_on_blackwell(*shape):
        found = bytearray(encode(*shape))
        found[10] |= 0x20
        return bytes(found)

    def noted(*shape):
        with monkeypatch.context() as patch:
            patch.setattr(tensor_map, "encode", as_on_blackwell)
            maps.append(tensor_map.tensor_map.__wrapped__(*shape))
        return tensor_map.tensor_map(*shape)

    monkeypatch.setattr(launch, "tensor_map", noted)
    q, k, v = torch.randn(3, 1, keys, 1, 128, dtype=torch.float16, device="cuda")
    expected = torch.softmax(q[0, :, 0].double() @ k[0, :, 0].double().T / 128**0.5, 1) @ v[0, :, 0].double()
    torch.testing.assert_close(nk.flash_attn_func(q, k, v)[0, :, 0].double(), expected, rtol=0, atol=2e-3)
    assert [has_bit(each) for each in maps] == [is_large] * 2
