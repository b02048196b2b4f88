"""The run behind docs/performance.md. This writes results.json, which tables.py turns into the docs' tables.

It needs an H200 to itself, Humming, FlashAttention-3, transformers and vLLM. Apart from the engines, 80 GB are enough.
"""

import argparse
import contextlib
import faulthandler
import io
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module, metadata
from pathlib import Path

import in_vllm
import mixed_in_vllm
import torch

from cache_tool.main import app
from nvrtc_kernels.tools.validation.run import versions

RESULTS = Path(__file__).with_name("results.json")
NINE = "34816x5120,5120x17408,248320x5120"
FOUR = "34816x5120,5120x17408,6144x4096,4096x4096"
LINEAR = {
    "decode": f"--shape {NINE},6144x4096,4096x4096 --interleaved",
    "fp8": "--format fp8 --shape 34816x5120,5120x17408,4640x4096",
    "fp16": f"--shape {NINE} --dtype fp16",
    "wide": f"--format nvfp4,fp8 --shape {FOUR} --rows 1,16,17,32,64,128,256,1024,4096",
    "between": f"--shape {FOUR} --rows 48,96,192,384,640,1536",
    "invariant": "--shape 34816x5120,4096x4096 --rows 64,256,4096 --batch-invariant",
    "formats": "--format fp8_block,mxfp4,mxfp8 --shape 34816x5120 --rows 1,16,256,4096",
    "mm_fp4 wide": "--op mm_fp4 --shape 34816x5120,5120x17408 --rows 256,4096",
}
NATIVE = {
    "host": "--shape 4096x4096 --rows 1 --host",
    "mm_fp4": "--op mm_fp4",
    "moe": "--op moe",
    "moe invariant": "--op moe --rows 256,4096 --batch-invariant",
}
ATTENTION = {
    "prefill": "--op attention --case prefill,long-prefill,corners",
    "attention decode": "--op attention --case decode --host",
    "wide heads": "--op attention --case wide",
    "router": "--op router",
    "step": "--op step --case llama-3.1-8b,llama-3.1-70b,qwen3-4b --rows 1,16,64",
}
THREE = "34816x5120,7168x16384,4096x4096"
INTEGERS = {
    "int4": f"--format int4 --shape {THREE} --rows 1,16,64,256,4096",
    "int4 variants": f"--format int4_g128_zp,int4_g32 --shape {THREE} --rows 1,16",
    "int4 moe": "--op moe --format int4",
}
PORTABLE = {
    "portable decode": f"--shape {NINE}",
    "portable wide": f"--shape {FOUR} --rows 4096",
    "portable moe": "--op moe --rows 16,4096",
    "portable attention": "--op attention --case prefill,decode",
    "int4 portable": f"--format int4,int4_g128_zp --shape {THREE} --rows 1,16",
}
FP8_EXPERTS = "--op moe --format fp8_block --case qwen3-30b-a3b,deepseek-v3 --rows 256,1024,4096"
FP8_INPUTS = {
    "a8": f"--input-format fp8 --format fp8_block,fp8 --shape {THREE} --rows 64,128,256,4096",
    "a8 four bits": f"--input-format fp8 --format nvfp4,mxfp4,int4 --shape {THREE} --rows 4096",
    "a8 moe": f"--input-format fp8 {FP8_EXPERTS}",
    "a8 moe plain": FP8_EXPERTS,
}
Section = Callable[[], Iterable[tuple[str, object]]]  # gives figures, each under its name in the results


def bench(flags: str) -> object:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := app(["bench", *flags.split(), "--json"], standalone_mode=False):
            raise RuntimeError(f"bench {flags} ended with status {status}")
    text = printed.getvalue()
    return json.loads(text[text.index("{\n") :])["cells"]  # a peer may print too


def script(name: str, module: str, function: str, *arguments: str) -> Section:
    return lambda: [(name, getattr(import_module(module), function)(*arguments))]


def machine(name: str, *packages: str) -> Section:
    def describe() -> dict[str, object]:
        # In a forked process, torch crashes if the driver is asked for its version before CUDA has started.
        gpu, peers = torch.cuda.get_device_name(), {package: metadata.version(package) for package in packages}
        return {"gpu": gpu, "cores": len(os.sched_getaffinity(0)), "versions": versions() | peers}

    return lambda: [(name, describe())]


def benches(flags_by_name: dict[str, str]) -> list[Section]:
    return [lambda name=name, flags=flags: [(name, bench(flags))] for name, flags in flags_by_name.items()]


def engines(*models: str, more: Iterable[in_vllm.Trial] = ()) -> list[Section]:
    """They start together, so they must fit the card together."""
    return [partial(in_vllm.measure, *(in_vllm.Trial(f"vllm {name}", name) for name in models), *more)]


# Each stage has a process of its own, with these variables.
Stage = tuple[dict[str, str], list[Section]]
AS_AMPERE = {"NVRTC_KERNELS_ARCH": "sm_80"}
KERNEL_STAGES: list[Stage] = [
    ({}, [machine("machine", "humming-kernels", "fa3-fwd", "vllm", "transformers"), *benches(LINEAR)]),
    ({}, benches(NATIVE | INTEGERS)),
    ({}, benches(ATTENTION)),
    ({}, [*benches(FP8_INPUTS), script("engine batches", "engine_batches", "measure")]),
    (AS_AMPERE, [*benches(PORTABLE), script("portable sparse", "engine_batches", "measure", "sparse")]),
    ({}, [script("decode step", "decode_step", "measure")]),
    ({}, [script("start-up", "startup", "measure"), script("prewarm", "prewarm", "measure")]),
    ({}, [script("model speed", "whole_model", "speed")]),
    ({}, [script("model memory", "whole_model", "memory")]),
]
ENGINE_STAGES: list[Stage] = [
    ({}, [machine("engine machine", "vllm", "humming-kernels")]),
    ({}, engines("Llama-3.1-8B AWQ", "Qwen3-8B block FP8", "gpt-oss-20b MXFP4")),
    ({}, engines("Llama-3.1-8B NVFP4", "Qwen3.6-27B NVFP4 and FP8")),
    ({}, engines("Qwen3-30B-A3B NVFP4", more=[mixed_in_vllm.TRIAL])),
]
TUNING_STAGES: list[Stage] = [
    ({}, [machine("tuning machine")]),
    ({}, [script("tuned model", "tuning_quality", "whole_model"), script("tuning", "tuning_quality", "measure")]),
]
# Each part records its machine, so one can be repeated without the others.
PARTS = {"kernels": KERNEL_STAGES, "vllm": ENGINE_STAGES, "tuning": TUNING_STAGES}


def write(path: Path, results: dict[str, object]) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def run_stage(variables: dict[str, str], sections: list[Section], path: Path) -> None:
    os.environ.update(variables)
    faulthandler.enable()
    start, status = time.perf_counter(), 0
    for section in sections:
        try:
            for name, found in section():
                rounded = json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.5g}"))
                write(path, json.loads(path.read_text()) | {name: rounded})
                print(f"{name}: done {time.perf_counter() - start:.0f} s into its stage", flush=True)
        except Exception:  # the other sections are still worth having
            traceback.print_exc()
            status = 1
        torch.cuda.empty_cache()
    sys.exit(status)


def main(path: Path, parts: list[str]) -> None:
    """Replaces those parts' figures in `path`, but only if every stage ends well."""
    unfinished, failures = path.with_suffix(".unfinished"), 0
    unfinished.write_text("{}")
    for variables, sections in (stage for part in parts for stage in PARTS[part]):
        process = multiprocessing.get_context("fork").Process(target=run_stage, args=(variables, sections, unfinished))
        process.start()
        process.join()
        failures += process.exitcode != 0
    if failures:
        sys.exit(f"{failures} of the stages failed. The other figures are in {unfinished}")
    write(path, (json.loads(path.read_text()) if path.exists() else {}) | json.loads(unfinished.read_text()))
    unfinished.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    parser.add_argument("--run", action="append", choices=PARTS, help="A part of the run. The default is all of them.")
    options = parser.parse_args()
    main(options.results, options.run or list(PARTS))
