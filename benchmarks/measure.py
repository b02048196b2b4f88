"""The runs behind docs/performance.md. This writes results.json, which tables.py turns into the docs' tables.

It needs a Hopper card of 80 GB to itself, Humming, FlashAttention-3, transformers and vLLM.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from pathlib import Path

import torch
from random_checkpoint import MODELS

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
PORTABLE_LINEAR = {"portable decode": f"--shape {NINE}", "portable wide": f"--shape {FOUR} --rows 4096"}
PORTABLE = {"portable moe": "--op moe --rows 16,4096"}
PORTABLE_ATTENTION = {"portable attention": "--op attention --case prefill,decode"}
THREE = "34816x5120,7168x16384,4096x4096"
INTEGERS = {
    "int4": f"--format int4 --shape {THREE} --rows 1,16,64,256,4096",
    "int4 variants": f"--format int4_g128_zp,int4_g32 --shape {THREE} --rows 1,16",
    "int4 moe": "--op moe --format int4",
}
PORTABLE_INTEGERS = {"int4 portable": f"--format int4,int4_g128_zp --shape {THREE} --rows 1,16"}
FP8_EXPERTS = "--op moe --format fp8_block --case qwen3-30b-a3b,deepseek-v3 --rows 256,1024,4096"
FP8_INPUTS = {
    "a8": f"--input-format fp8 --format fp8_block,fp8 --shape {THREE} --rows 64,128,256,4096",
    "a8 four bits": f"--input-format fp8 --format nvfp4,mxfp4,int4 --shape {THREE} --rows 4096",
    "a8 moe": f"--input-format fp8 {FP8_EXPERTS}",
    "a8 moe plain": FP8_EXPERTS,
}
Section = Callable[[], object]


def bench(flags: str) -> object:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := app(["bench", *flags.split(), "--json"], standalone_mode=False):
            raise RuntimeError(f"bench {flags} ended with status {status}")
    text = printed.getvalue()
    return json.loads(text[text.index("{\n") :])["cells"]  # a peer may print too


def script(module: str, function: str, *arguments: str) -> Section:
    return lambda: getattr(import_module(module), function)(*arguments)


def machine(*packages: str) -> dict[str, object]:
    peers = {name: metadata.version(name) for name in packages}
    return {"gpu": torch.cuda.get_device_name(), "cores": len(os.sched_getaffinity(0)), "versions": versions() | peers}


def benches(flags_by_section: dict[str, str]) -> dict[str, Section]:
    return {name: partial(bench, flags) for name, flags in flags_by_section.items()}


# Each stage has a process of its own, with these variables.
Stage = tuple[dict[str, str], dict[str, Section]]
AS_AMPERE = {"NVRTC_KERNELS_ARCH": "sm_80"}
MAIN_STAGES: list[Stage] = [
    ({}, {"machine": partial(machine, "humming-kernels", "transformers")} | benches(NATIVE)),
    (AS_AMPERE, benches(PORTABLE)),
    ({}, {"decode step": script("decode_step", "measure")}),
    ({}, {"start-up": script("startup", "measure"), "prewarm": script("prewarm", "measure")}),
    ({}, {"model speed": script("whole_model", "speed")}),
    ({}, {"model memory": script("whole_model", "memory")}),
]
LINEAR_STAGES: list[Stage] = [
    ({}, {"linear machine": partial(machine, "humming-kernels")} | benches(LINEAR)),
    (AS_AMPERE, benches(PORTABLE_LINEAR)),
]
ATTENTION_STAGES: list[Stage] = [
    ({}, {"attention machine": partial(machine, "fa3-fwd", "vllm")} | benches(ATTENTION)),
    (AS_AMPERE, benches(PORTABLE_ATTENTION)),
    ({}, {"engine batches": script("engine_batches", "measure")}),
    (AS_AMPERE, {"portable sparse": script("engine_batches", "measure", "sparse")}),
    ({}, {"mixed in vllm": script("mixed_in_vllm", "measure")}),
]
FP8_STAGES: list[Stage] = [({}, {"a8 machine": partial(machine, "humming-kernels", "vllm")} | benches(FP8_INPUTS))]
INTEGER_STAGES: list[Stage] = [
    ({}, {"int4 machine": partial(machine, "humming-kernels")} | benches(INTEGERS)),
    (AS_AMPERE, benches(PORTABLE_INTEGERS)),
]
ENGINE_STAGES: list[Stage] = [
    ({}, {"vllm machine": partial(machine, "vllm")}),
    *(({}, {f"vllm {name}": script("in_vllm", "measure", name)}) for name in MODELS),
]
TUNING_STAGES: list[Stage] = [
    ({}, {"tuning machine": machine}),
    ({}, {"tuning": script("tuning_quality", "measure"), "tuned model": script("tuning_quality", "whole_model")}),
]
# Each run records its machine, so one can be repeated without the other.
RUNS = {"main": MAIN_STAGES, "linear": LINEAR_STAGES, "fp8": FP8_STAGES, "integers": INTEGER_STAGES}
RUNS |= {"attention": ATTENTION_STAGES, "vllm": ENGINE_STAGES, "tuning": TUNING_STAGES}


def write(path: Path, results: dict[str, object]) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def run_stage(variables: dict[str, str], sections: dict[str, Section], path: Path) -> None:
    os.environ.update(variables)
    for name, section in sections.items():
        start = time.perf_counter()
        try:
            found = section()
        except Exception:  # the other sections are still worth having
            traceback.print_exc()
            continue
        finally:
            torch.cuda.empty_cache()
        rounded = json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.5g}"))
        write(path, json.loads(path.read_text()) | {name: rounded})
        print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)


def main(path: Path, runs: list[str]) -> None:
    """Replaces those runs' sections of `path`, but only if every one of them ends well."""
    stages = [stage for run in runs for stage in RUNS[run]]
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_text("{}")
    for variables, sections in stages:
        process = multiprocessing.get_context("fork").Process(target=run_stage, args=(variables, sections, unfinished))
        process.start()
        process.join()
    found = json.loads(unfinished.read_text())
    if failed := [name for _, sections in stages for name in sections if name not in found]:
        sys.exit(f"failed: {', '.join(failed)}. The rest is in {unfinished}")
    write(path, (json.loads(path.read_text()) if path.exists() else {}) | found)
    unfinished.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    parser.add_argument("--run", action="append", choices=RUNS, help="The default is all of them.")
    options = parser.parse_args()
    main(options.results, options.run or list(RUNS))
