"""Files that a release wrote must open in every later one. Add files to stored/, and never make them again."""

import json

import pytest
import torch
from safetensors.torch import load_file, save

import nvrtc_kernels as nk
from nvrtc_kernels.jit import tables
from nvrtc_kernels.jit.bundle import import_bundle
from nvrtc_kernels.ops.registry import OPS
from nvrtc_kernels.warmup.prewarm import Job
from nvrtc_kernels.warmup.spec import read_spec
from tests.support.oracle import random_weight
from tests.support.paths import GOLDEN, STORED
from tests.support.processes import get


def test_bundle_and_entry_format_1(empty_cache):
    assert import_bundle(STORED / "bundle-1") == 1
    assert not get(7)


def test_tuning_table_format_1_in_a_file_a_bundle_and_a_spec(empty_cache):
    """Its timings are invented. Its layers go stale with their kernels, but must still name their problems."""
    stored = json.loads((STORED / "table-1.json").read_text())
    assert import_bundle(STORED / "bundle-2") == 1 and not get(7)
    for table in (tables.read(STORED / "table-1.json"), *tables.scan()[0]):
        assert table.to_object() == stored
    requests = read_spec(str(STORED / "spec-2.jsonl"))
    assert [request.op for request in requests] == ["linear", "moe", "attention"]
    for request, layer in zip(requests, stored["layers"], strict=True):
        (space,) = OPS[request.op].spaces(request.problem, request.target)
        assert space.layer_in(request.table).choices == space.layer_in(table).choices == layer["choices"]
    assert len(tables.scan()[0]) == 1


def test_spec_format_1(empty_cache):
    job = Job()
    job.add_requests(read_spec(str(STORED / "spec-1.jsonl")))
    report = job.run(dry_run=True)
    assert [shape["op"] for shape in report.shapes] == ["linear", "custom"] and report.kernels >= 2


def test_spec_format_1_of_every_op(empty_cache):
    text = "".join((STORED / f"spec-1-{name}.jsonl").read_text() for name in ("every-op", "rms-norm", "step", "router"))
    requests = read_spec(text)
    assert [request.op for request in requests] == list(OPS)
    for request, line in zip(requests, text.splitlines(), strict=True):
        written, stored = json.loads(request.to_json()), json.loads(line)
        assert written["target"] == stored["target"] and written["problem"].items() >= stored["problem"].items()
        assert OPS[request.op].programs(request.problem, request.target)


@pytest.mark.parametrize("layer", ["nvfp4", "w4a4", "fp8", "fp8_block", "mxfp4", "mxfp8"])
def test_state_dict_layout_1(layer):
    tensors = load_file(STORED / "state-dict-1.safetensors")
    state = {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{layer}.")}
    format, input_scale = ("nvfp4", 1.0) if layer == "w4a4" else (layer, None)
    blank = nk.pack_weight(*nk.quantize(torch.zeros(16, 64), format), format, input_scale=input_scale)
    module = nk.QuantLinear(blank, torch.zeros(16) if "bias" in state else None)
    module.load_state_dict(state)
    assert torch.equal(nk.dequantize(module.weight), tensors[f"dequantized.{layer}"])
    assert save(module.state_dict()) == save(state)


def test_pickled_weight_format_1():
    w = torch.load(STORED / "weight-1.pt", weights_only=False)
    assert torch.equal(nk.dequantize(w), load_file(GOLDEN / "modelopt_nvfp4_edge.safetensors")["dequant_f32"])


def test_pickled_weight_format_3():
    w = torch.load(STORED / "weight-3.pt", weights_only=False)
    assert torch.equal(
        nk.dequantize(w), load_file(STORED / "state-dict-1-integers.safetensors")["dequantized.int4_g128_zp"]
    )


def test_pickled_weight_format_4():
    weights = torch.load(STORED / "weight-4.pt", weights_only=False)
    assert [w.input_format for w, _ in weights] == ["fp8"] * 3 and "input_scale" in repr(weights[0][0])
    assert all(torch.equal(nk.dequantize(w), dense) for w, dense in weights)


def test_pickled_weight_format_5():
    weights = torch.load(STORED / "weight-5.pt", weights_only=False)
    assert [(w.gated, w.input_format) for w, _ in weights] == [(True, None), (True, "fp8"), (True, "nvfp4")]
    assert all(torch.equal(nk.dequantize(w), dense) for w, dense in weights)


@pytest.mark.parametrize("format", ["int4_g128_zp", "int8_row"])
def test_state_dict_layout_1_of_integers(format):
    tensors = load_file(STORED / "state-dict-1-integers.safetensors")
    state = {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{format}.")}
    module = nk.QuantLinear(random_weight(8, 256, format).pack())
    module.load_state_dict(state)
    assert torch.equal(nk.dequantize(module.weight), tensors[f"dequantized.{format}"])
    assert save(module.state_dict()) == save(state)


def test_saved_model_layout_1(tmp_path):
    """Its Mixtral experts are named gate_proj, up_proj and down_proj, which transformers alone does not know."""
    from nvrtc_kernels.integrations.transformers.experts import QuantExperts
    from tests.support.twins import load

    model = load(STORED / "model-1")
    assert isinstance(model.model.layers[0].mlp.experts, QuantExperts)
    model.save_pretrained(tmp_path)
    assert save(load_file(tmp_path / "model.safetensors")) == save(load_file(STORED / "model-1" / "model.safetensors"))
