import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # the workers already fill the cores
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory, worker_id):
    """No test touches the user's cache. Workers share one, so each kernel compiles once."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVRTC_KERNELS_CACHE_DIR", str((base if worker_id == "master" else base.parent) / "kernels"))
        patch.delenv("NVRTC_KERNELS_CACHE_PATH", raising=False)
        patch.delenv("NVRTC_KERNELS_JIT", raising=False)
        patch.delenv("NVRTC_KERNELS_UNVALIDATED", raising=False)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def dtype():
    """bf16 wherever the GPU under test has it."""
    from nvrtc_kernels.jit.driver import current_target

    return torch.float16 if torch.cuda.is_available() and current_target().capability < 80 else torch.bfloat16


@pytest.fixture(params=["bf16", "fp16"])
def each_dtype(request, dtype):
    if request.param == "bf16" and dtype != torch.bfloat16:
        pytest.skip("Turing has no bf16")
    return torch.bfloat16 if request.param == "bf16" else torch.float16
