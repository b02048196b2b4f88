"""Files that a release wrote must open in every later one. Add files to stored/, and never make them again."""

from pathlib import Path

import torch
from processes import get
from safetensors.torch import load_file

import nvrtc_kernels as nk
from nvrtc_kernels.jit.bundle import import_bundle
from nvrtc_kernels.models.prewarm import Job
from nvrtc_kernels.models.spec import read_spec

HERE = Path(__file__).parent


def test_bundle_and_entry_format_1(empty_cache):
    assert import_bundle(HERE / "stored" / "bundle-1") == 1
    assert not get(7)


def test_spec_format_1(empty_cache):
    job = Job()
    job.add_requests(read_spec(str(HERE / "stored" / "spec-1.jsonl")))
    report = job.run(dry_run=True)
    assert [shape["op"] for shape in report.shapes] == ["linear", "custom"] and report.kernels >= 2


def test_pickled_weight_format_1():
    w = torch.load(HERE / "stored" / "weight-1.pt", weights_only=False)
    assert torch.equal(nk.dequantize(w), load_file(HERE / "golden" / "modelopt_nvfp4_edge.safetensors")["dequant_f32"])
