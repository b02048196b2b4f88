import os
import re

import checkpoints
import pytest
import torch

from nvrtc_kernels.integrations.engines import fp4, policy
from nvrtc_kernels.jit.target import gpu_target

# Every engine stays on loopback and reports to no one.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {} if torch.cuda.is_available() else {"VLLM_TARGET_DEVICE": "cpu"}
os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an engine starts very slowly without its bytecode


@pytest.fixture(scope="session", autouse=True)
def engine_caches(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = os.environ["SGLANG_CACHE_DIR"] = str(tmp_path_factory.mktemp("engine-cache"))


@pytest.fixture
def on_sm120(monkeypatch):
    """The plugins believe in a validated RTX 5090. Returns a stand-in for FlashInfer, which needs one."""
    monkeypatch.setattr(policy, "capability", lambda: 120)
    monkeypatch.setattr(fp4, "current_target", lambda: gpu_target("rtx5090"))
    monkeypatch.setattr(type(fp4.GATE), "is_open", lambda *_: True)
    monkeypatch.setattr(fp4, "_loaded", set())
    monkeypatch.setattr(fp4, "preload", lambda *_: None)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    return lambda a, b, a_descale, b_descale, alpha, out_dtype, **options: torch.zeros(len(a), b.shape[1])


@pytest.fixture
def checkpoint(tmp_path):
    return lambda name: checkpoints.write(name, tmp_path / re.sub(r"\W", "-", name))
