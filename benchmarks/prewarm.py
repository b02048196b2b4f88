"""Times prewarm, a lookup in a small and in a large cache, and reading a very large quant config. Needs no GPU."""

import json
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from nvrtc_kernels import prewarm
from nvrtc_kernels.checkpoints.presets import PRESETS
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear import plan, rule


def timed(call: Callable[[], object]) -> dict[str, float]:
    for memo in (plan.choose_tiling, rule.wide_kernels, rule.skinny_kernels):
        memo.cache_clear()  # as in a new process
    start = time.perf_counter()
    report = call()
    return {"seconds": time.perf_counter() - start, "kernels": report.kernels}


def lookup_seconds(cache: Path, count: int) -> float:
    slot = Slot(plan.programs(LinearProblem(64, 64, "nvfp4"), gpu_target("h100"))[0])
    slot.obtain()
    for index in range(count - 1):
        (cache / slot.name).with_name(f"other-{index:032x}.cubin").touch()
    return min(timeit.repeat(slot.find, number=200, repeat=5)) / 200


def write_large_config(folder: Path) -> int:
    """Nemotron-3-Super's size: 40 layers of 512 experts, each listed."""
    config = PRESETS["nemotron-3-super"] | {"hybrid_override_pattern": "ME" * 40, "quantization_config": None}
    layers = {
        f"backbone.layers.{layer}.mixer.experts.{expert}.{part}_proj": {"quant_algo": "NVFP4", "group_size": 16}
        for layer in range(1, 80, 2)
        for expert in range(512)
        for part in ("up", "down")
    }
    (folder / "config.json").write_text(json.dumps(config))
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}, indent=4))


def measure() -> dict[str, object]:
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(NVRTC_KERNELS_CACHE_DIR=f"{name}/model", NVRTC_KERNELS_CACHE_PATH="")
        found: dict[str, object] = {state: timed(lambda: prewarm("qwen3.8-27b", "h100")) for state in ("cold", "warm")}
        os.environ["NVRTC_KERNELS_CACHE_DIR"] = f"{name}/lookups"
        found["lookups"] = [lookup_seconds(Path(name, "lookups"), count) for count in (10, 10_000)]
        size = write_large_config(Path(name))
        return found | {"large config": timed(lambda: prewarm(name, gpu="h100", dry_run=True)) | {"bytes": size}}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
