"""Whatever a dialect's writer stores is read exactly, and whatever differs from that is refused by name."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import nvrtc_kernels as nk
from nvrtc_kernels.checkpoints.sources import Source
from nvrtc_kernels.checkpoints.stored import StoredModel
from nvrtc_kernels.integrations.transformers.experts import pack_onto
from nvrtc_kernels.models.layers import list_layers
from nvrtc_kernels.quant.formats import FORMATS
from nvrtc_kernels.quant.shards import naming
from tests.models.test_models import JUNK, LLAMA, places
from tests.support.dialects import awq, compressed, gptq, native_fp8

DOWN, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts"
BITS, GROUPS, EITHER = st.sampled_from([4, 8]), st.sampled_from([32, 64, 128, -1]), st.booleans()
BLOCKS = st.sampled_from([32, 64, 128])
DIALECTS = st.one_of(
    st.builds(awq, GROUPS),
    st.builds(gptq, BITS, GROUPS, EITHER, st.sampled_from(["gptq", "gptq_v2"])),
    st.builds(compressed, BITS, GROUPS, EITHER, EITHER, st.sampled_from([torch.float16, torch.float32])),
    st.builds(native_fp8, BLOCKS | st.none(), EITHER),
)
SIZES = st.tuples(st.integers(1, 40).map(lambda n: 8 * n), st.sampled_from([128, 256, 384]))
DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool, torch.float8_e4m3fn]
DTYPES += [torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32]


def read(tensors, config, names, interleaved=False):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path)
        stored = StoredModel([path], Source({"quantization_config": config}, {}), interleaved)
        return [value_of(stored, stored.describe(name)) for name in names]


def value_of(stored, layer):
    parts = stored.read(layer)
    with naming(layer.name):  # as the loader does
        return nk.dequantize(pack_onto(parts, layer.format, torch.float16, torch.device("cpu"))).float()


def written(dialect, size):
    torch.manual_seed(sum(size))
    tensors, exact = dialect[1](torch.randn(size) / 10)
    return {f"{DOWN}.{leaf}": tensor for leaf, tensor in tensors.items()}, exact


@given(DIALECTS, SIZES)
def test_a_layer_of_any_dialect_and_size_is_read_exactly(dialect, size):
    tensors, exact = written(dialect, size)
    assert torch.equal(*read(tensors, dialect[0], [DOWN]), exact)


@st.composite
def damaged(draw, tensor):
    """None is a dropped tensor. Another shape has other values, so that no reader can get the right result from it."""
    kind = draw(st.sampled_from(["dropped", "retyped", "reshaped", "non-finite"]))
    if kind == "retyped":
        other = tensor.double().to(draw(st.sampled_from(DTYPES)))
        assume(torch.equal(other.double(), tensor.double()) or other.is_floating_point() != tensor.is_floating_point())
        return other
    if kind == "reshaped":
        sizes = st.sampled_from([0, 1, 2, 3, *tensor.shape])
        shape = draw(st.lists(sizes, max_size=3).map(torch.Size))
        assume(shape != tensor.shape and 1 != shape.numel() < 2**20)
        return tensor.double().flatten()[torch.arange(shape.numel()) % tensor.numel()].view(shape).to(tensor.dtype)
    if kind == "non-finite":
        assume(tensor.is_floating_point())
        values = tensor.float().flatten().clone()
        values[draw(st.integers(0, len(values) - 1))] = torch.nan
        return values.view(tensor.shape).to(tensor.dtype)
    return None


@pytest.mark.filterwarnings("error::UserWarning")
@settings(max_examples=400)
@given(st.data(), DIALECTS, SIZES)
def test_a_damaged_layer_is_read_exactly_or_refused_by_name(data, dialect, size):
    tensors, exact = written(dialect, size)
    key = data.draw(st.sampled_from(sorted(tensors)))
    if (other := data.draw(damaged(tensors.pop(key)))) is not None:
        tensors[key] = other
    try:
        (found,) = read(tensors, dialect[0], [DOWN])
    except (ValueError, TypeError, nk.UnsupportedError, UserWarning) as error:
        assert DOWN in str(error)
    else:
        assert found.shape != exact.shape or torch.equal(found, exact)


@settings(max_examples=300)
@given(st.data(), DIALECTS, JUNK)
def test_settings_with_any_field_replaced_give_known_formats_or_a_cause(data, dialect, junk):
    holder = config = copy.deepcopy(dialect[0])
    *parents, last = data.draw(st.sampled_from(list(places(config))[1:]))
    for key in parents:
        holder = holder[key]
    holder[last] = junk
    try:
        listing = list_layers(Source(LLAMA | {"quantization_config": config}, {}), [1])
    except (ValueError, nk.UnsupportedError) as error:
        assert len(str(error)) > 20
    else:
        assert (listing.layers or listing.skipped) and all(layer.format in FORMATS for layer in listing.layers)


@settings(max_examples=20)
@given(BLOCKS, st.integers(1, 3), st.integers(1, 4), st.integers(1, 2), EITHER)
def test_stacked_experts_are_read_as_their_own_layers(block, experts, hidden, width, transposed):
    config, write = native_fp8(block)
    sizes = {"gate_up_proj": (256 * width, 128 * hidden), "down_proj": (128 * hidden, 128 * width)}
    tensors, exact = {}, {}
    for stack, size in sizes.items():
        parts, values = zip(*(write(torch.randn(size) / 10) for _ in range(experts)), strict=True)
        for suffix, leaf in {"": "weight", "_scale_inv": "weight_scale_inv"}.items():
            whole = torch.stack([each[leaf] for each in parts])
            tensors[f"{EXPERTS}.{stack}{suffix}"] = whole.mT if transposed else whole
        leaves = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, value in enumerate(values):
            exact |= {f"{EXPERTS}.{expert}.{x}": own for x, own in zip(leaves, value.chunk(len(leaves)), strict=True)}
    assert all(map(torch.equal, read(tensors, config, exact), exact.values()))


def test_an_empty_stack_cannot_claim_endless_experts():
    stack = torch.empty(2**40, 0, 128, dtype=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=f"{EXPERTS}.down_proj: it has {2**40} experts"):
        read({f"{EXPERTS}.down_proj": stack}, native_fp8()[0], [])
