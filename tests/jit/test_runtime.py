"""Import, the compiler's errors, devices and the launcher."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit import compiler, driver, entry
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.launch import Kernel
from nvrtc_kernels.jit.request import Request
from nvrtc_kernels.jit.target import SHARED_BYTES, Target, gpu_target, target_of
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.plan import programs
from nvrtc_kernels.warmup.spec import read_spec
from tests.support.oracle import assert_rounded, random_weight
from tests.support.processes import entries, program, run


def test_import_loads_nothing_and_writes_nothing(empty_cache):
    script = """
import subprocess
check = "import sys, nvrtc_kernels; print(sorted({'torch', 'jinja2', 'cuda.bindings.driver'} & set(sys.modules)))"
subprocess.run([sys.executable, "-c", check])
"""
    assert run(script) == "[]" and not empty_cache.exists()


def test_prewarm_needs_neither_torch_nor_the_driver(empty_cache):
    script = """
import nvrtc_kernels as nk
get(), nk.prewarm("llama-3.1-8b", gpu="t4", dry_run=True)
print("torch" in sys.modules, "libcuda.so" in open("/proc/self/maps").read())
"""
    assert run(script) == "False False"


@pytest.mark.parametrize(
    ("capability", "shared_bytes", "expected"),
    [(107, 333_824, "compute_80"), (88, 101_376, "compute_86"), (103, 232_448, "sm_103a")],
)
def test_an_unknown_architecture_gets_amperes_ptx(capability, shared_bytes, expected):
    target = target_of(capability, 216, shared_bytes)
    assert (target.compile_arch, target.sms) == (expected, 216) and target.shared_bytes <= shared_bytes
    spec = Request("linear", LinearProblem(64, 128, "nvfp4", "bf16"), target).to_json()
    (request,) = read_spec(spec)
    assert {Slot(each).name.split("/")[0] for each in programs(request.problem, request.target)} == {expected}


def test_every_public_name_loads():
    assert all(callable(getattr(nk, name)) for name in nk.__all__)
    errors = (nk.CompileError, nk.UnsupportedError, nk.CacheMissError, nk.DriverError)
    assert all(issubclass(error, nk.KernelError) for error in errors)


def test_a_missing_or_wrong_nvrtc_says_how_to_install_it(monkeypatch):
    def absent():
        raise RuntimeError("libnvrtc.so.13 not found")

    for version, cause in ((absent, "libnvrtc.so.13 not found"), (lambda: (0, 12, 8), "found NVRTC 12.8")):
        monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", version)
        with pytest.raises(nk.CompileError, match=f"{cause}.*pip install"):
            compiler.compile_source("", "empty", gpu_target("h100"))


def test_missing_builtins_show_the_log_and_the_fix():
    with pytest.raises(nk.CompileError, match=r"(?s)failed to open libnvrtc-builtins.*pip install"):
        compiler.compile_source("#error failed to open libnvrtc-builtins.so.13.0", "probe", gpu_target("h100"))


@pytest.fixture
def mixed_host(monkeypatch):
    """A driver's answers for a machine with a T4, an H100 and a V100."""
    gpus = [(7, 5, 40, 65_536), (9, 0, 132, 232_448), (7, 0, 80, 98_304)]
    order = ["CAPABILITY_MAJOR", "CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT", "OPTIN"]
    host = SimpleNamespace(version=13_000)
    answers = {
        "cuInit": lambda flags: (0,),
        "cuDriverGetVersion": lambda: (0, host.version),
        "cuDeviceGetCount": lambda: (0, len(gpus)),
        "cuDeviceGet": lambda index: (0, gpus[index]),
        "cuDeviceGetAttribute": lambda which, gpu: (0, gpu[[which.name.endswith(end) for end in order].index(True)]),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(driver.cu, name, answer)
    monkeypatch.delenv("NVRTC_KERNELS_ARCH", raising=False)
    return host


def test_each_device_has_its_own_target(mixed_host):
    assert [driver.device_target(index) for index in (0, 1)] == [gpu_target("t4"), gpu_target("h100")]
    with pytest.raises(nk.UnsupportedError, match="GPU 2 is sm_70"):
        driver.device_target(2)


def test_an_old_driver_is_explained(mixed_host):
    mixed_host.version = 12_080
    with pytest.raises(nk.UnsupportedError, match=r"supports CUDA 12\.8.*driver 580"):
        driver.device_target(1)


def test_an_older_architecture_can_be_forced(mixed_host, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_ARCH", "SM_86")
    assert driver.device_target(1) == Target("sm_86", 132, SHARED_BYTES["sm_86"], ptx=True)
    with pytest.raises(nk.UnsupportedError, match="cannot run on a GPU of sm_75"):
        driver.device_target(0)
    monkeypatch.setenv("NVRTC_KERNELS_ARCH", "ampere")
    with pytest.raises(ValueError, match="NVRTC_KERNELS_ARCH: unknown architecture"):
        driver.device_target(1)


def test_a_miss_with_jit_off_names_the_request_that_fills_it(empty_cache, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_JIT", "0")
    request = Request("linear", LinearProblem(64, 64, "fp8"), gpu_target("a100"))
    with pytest.raises(nk.CacheMissError) as caught:
        Slot(programs(request.problem, request.target)[0]).serve(request)
    *command, spec = shlex.split(str(caught.value).splitlines()[-1])
    assert command == ["nvrtc-kernels", "prewarm", "--spec"] and read_spec(spec) == [request]


@pytest.mark.gpu
def test_an_image_that_the_driver_refuses_is_a_miss(empty_cache):
    tiny = replace(program(41), target=driver.current_target())
    good = Slot(tiny).obtain()[0]
    entries(empty_cache)[0].write_bytes(entry.encode(replace(good, image=b"not an image\0")))
    y = torch.ones(1, dtype=torch.int32, device="cuda")
    Kernel(tiny, 0).launch(1, torch.cuda.current_stream().cuda_stream, [y.data_ptr()])
    assert y.item() == 41 and Slot(tiny).find().image == good.image


@pytest.mark.gpu
def test_after_preload_no_size_compiles_or_reads_the_disk(dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(tmp_path / "used.jsonl"))
    stored = random_weight(1400, 1024, "nvfp4", "cuda")
    w = stored.pack(dtype)
    nk.preload(w)
    before, x = nk.stats(), torch.randn(20_000, 1024, dtype=dtype, device="cuda")
    exact = stored.linear(x)
    for m in [*range(1, 1200, 13), 5000, 20_000]:
        assert_rounded(nk.linear(x[:m], w), exact[:m])
    assert nk.stats() == before
    (request,) = read_spec(str(tmp_path / "used.jsonl"))
    assert (request.problem.n, request.problem.k, request.target) == (1400, 1024, driver.current_target())
