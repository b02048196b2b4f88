import pytest
import torch
from safetensors.torch import load, load_file, save

import nvrtc_kernels as nk
from tests.support.oracle import FORMATS, Weight, assert_rounded, k_for, random_weight
from tests.support.paths import GOLDEN


@pytest.mark.parametrize(
    ("folder", "format"),
    [
        ("nvfp4", "nvfp4"),
        ("fp8", "fp8"),
        ("fp8_pc_pt", "fp8"),
        ("fp8_pb_wo", "fp8"),
        ("mxfp4", "mxfp4"),
        ("mxfp8", "mxfp8"),
    ],
)
def test_a_modelopt_layer_loads_and_saves_byte_for_byte(folder, format):
    tensors = load_file(GOLDEN / f"tiny_llama_{folder}" / "model.safetensors")
    state = {key.rpartition(".")[2]: tensor for key, tensor in tensors.items() if "down_proj" in key}
    blank = torch.zeros_like(state["weight"].view(torch.uint8)).view(state["weight"].dtype)
    module = nk.QuantLinear(nk.pack_weight(blank, state["weight_scale"], None, format))
    module.load_state_dict(state)
    state.pop("input_scale", None)
    assert save(module.state_dict()) == save(state)


@pytest.mark.parametrize("format", FORMATS)
def test_changing_dtype_and_device_rounds_no_scale(format, device):
    k = k_for(format, 672)
    stored, bias = random_weight(1352, k, format), torch.randn(1352, dtype=torch.bfloat16)
    module = nk.QuantLinear(stored.pack(), bias)
    before = nk.dequantize(module.weight)
    module = torch.nn.Sequential(module).float().to(device, torch.float16)[0]
    assert torch.equal(nk.dequantize(module.weight).cpu(), before)
    x = torch.randn(3, k, dtype=torch.float16)
    assert_rounded(module(x.to(device)).cpu(), stored.linear(x, bias.half()))


@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_carries_the_value_to_another_module(format):
    first, second = (nk.QuantLinear(random_weight(40, 256, format).pack()) for _ in range(2))
    second.load_state_dict(load(save(first.state_dict())))
    assert torch.equal(nk.dequantize(second.weight), nk.dequantize(first.weight))


@pytest.mark.parametrize(
    ("saved", "loaded", "cause"),
    [("int4_g32", "int4_g32_zp", "missing: weight_zero_point"), ("int4_g32_zp", "int4_g32", "format int4_g32_zp into")],
)
def test_zero_points_are_never_dropped_or_assumed(saved, loaded, cause):
    first, second = (nk.QuantLinear(random_weight(40, 64, format).pack()) for format in (saved, loaded))
    with pytest.raises(RuntimeError, match=cause):
        second.load_state_dict(first.state_dict(), strict=False)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_module_from_the_meta_device(assign):
    stored, bias = random_weight(40, 64, "nvfp4"), torch.randn(40)
    state = load(save(nk.QuantLinear(stored.pack(), bias).state_dict()))
    module = nk.QuantLinear(random_weight(40, 64, "nvfp4").pack(), torch.zeros(40)).to("meta")
    x = torch.randn(8, 64, dtype=torch.bfloat16)
    assert module(x.to("meta")).shape == (8, 40)
    (module if assign else module.to_empty(device="cpu")).load_state_dict(state, assign=assign)
    assert_rounded(module(x), Weight("nvfp4", *stored.tensors).linear(x, bias))


def test_a_weight_never_loads_without_its_scales():
    module = nk.QuantLinear(random_weight(40, 64, "nvfp4").pack())
    before, state = nk.dequantize(module.weight), nk.QuantLinear(random_weight(40, 64, "nvfp4").pack()).state_dict()
    del state["weight_scale_2"]
    with pytest.raises(RuntimeError, match="missing: weight_scale_2"):
        module.load_state_dict(state, strict=False)
    assert torch.equal(nk.dequantize(module.weight), before)
