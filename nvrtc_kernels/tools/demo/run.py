"""Runs the demo's layers here and in a second process."""

import json
import subprocess
import sys
from typing import Any

import torch

from ...errors import KernelError
from ...jit import settings
from . import layers


def run_demo(gpu: str | None) -> dict[str, Any]:
    """With a named GPU, or on a machine without one, no kernel runs."""
    if gpu is None and not torch.cuda.is_available():
        gpu = "h100"
    first = layers.run_layers(gpu)
    child = subprocess.run([sys.executable, "-m", layers.__name__, gpu or ""], capture_output=True, text=True)
    if child.returncode:
        raise KernelError(f"the demo's second process failed:\n{child.stderr}")
    second = json.loads(child.stdout.splitlines()[-1])
    if second["compiles"]:
        raise KernelError(f"the second process had to compile: the cache {settings.cache_dir()} kept nothing")
    name = gpu or torch.cuda.get_device_name()
    return {
        "gpu": name,
        "kernels_ran": gpu is None,
        "cache": str(settings.cache_dir()),
        "first": first,
        "second": second,
    }
