"""Records what the library would build and launch, so that two commits can be compared without a GPU.

    python scripts/fingerprint.py record before.json
    python scripts/fingerprint.py record after.json --cubins linear,moe
    python scripts/fingerprint.py compare before.json after.json

A record has the plans of every preset, format and GPU: each kernel's launch settings, and for a range of batch sizes
the kernels that a call launches, with their grids and argument bytes. It also has the hashes of a sample of cubins that
covers every format on every architecture. `compare` lists what differs, and exits with 1 if anything does.
"""

import argparse
import hashlib
import io
import json
import os
import re
import struct
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from elftools.elf.elffile import ELFFile

from nvrtc_kernels.checkpoints.presets import PRESETS
from nvrtc_kernels.jit import driver, tensor_map
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.launch import Kernel
from nvrtc_kernels.jit.program import Program
from nvrtc_kernels.jit.target import GPUS, Target, gpu_target
from nvrtc_kernels.ops.attention import runner as attention
from nvrtc_kernels.ops.attention.call import Inputs, make_options
from nvrtc_kernels.ops.attention.problem import AttentionProblem, MergeProblem
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear import runner as linear
from nvrtc_kernels.ops.mm_fp4 import runner as mm_fp4
from nvrtc_kernels.ops.mm_fp4.plan import GATE
from nvrtc_kernels.ops.mm_fp4.problem import MmFp4Problem, QuantizeProblem
from nvrtc_kernels.ops.moe import runner as moe
from nvrtc_kernels.ops.moe.problem import MoeProblem
from nvrtc_kernels.ops.registry import OPS
from nvrtc_kernels.ops.rowwise.plan import NormProblem
from nvrtc_kernels.quant.formats import FORMATS
from nvrtc_kernels.quant.packed import TORCH_DTYPES
from nvrtc_kernels.warmup.prewarm import model_listing
from nvrtc_kernels.warmup.problems import Serving, attention_problems, caches_of, fp4_problems, weight_problems

ROWS = (1, 9, 17, 33, 64, 100, 256, 640, 4096)
COMPILED_GPUS = ("t4", "a100", "rtx4090", "h100", "b200", "rtx-pro-6000")
# Of the formats that have variants, these have every decoder path between them.
_VARIANTS = ("int4_g128", "int4_g32_zp", "int8_g64_f32", "int8_row_zp")
SAMPLED_FORMATS = [name for name, format in FORMATS.items() if not format.family or name in _VARIANTS]
Request = tuple[str, Any, str]  # an op, its problem and a GPU's name


def preset_requests() -> Iterator[Request]:
    for preset, format in product(PRESETS, SAMPLED_FORMATS):
        listing = model_listing(preset, [1, 4], False, format, [])
        for gpu in GPUS:
            options = Serving(batch_invariant=True), gpu_target(gpu)
            layers = [layer for layer in listing.layers if layer.op == "linear"]
            groups = [weight_problems(layer, *options) for layer in [*layers, *listing.experts]]
            if format == "nvfp4":
                groups += [fp4_problems(layer, *options) for layer in layers]
                groups += [
                    attention_problems(layer, *cache, *options)
                    for layer in listing.attention
                    for cache in caches_of(layer, options[0], True)
                ]
            yield from ((op, problem, gpu) for group in groups for op, problem in group)


def compiled_requests() -> Iterator[Request]:
    """Real and ragged shapes. Off Hopper, formats and GPUs take turns at them."""
    for index, gpu in enumerate(COMPILED_GPUS):
        dtype = "fp16" if gpu == "t4" else "bf16"
        for format in SAMPLED_FORMATS:
            turn, step = index + len(format), FORMATS[format].k_multiple
            hidden, width, k = (size + -size % step for size in (2720, 672, 4128))
            if turn % 2 or gpu == "h100":
                yield "linear", LinearProblem(34816, 5120, format, dtype), gpu
                yield "moe", MoeProblem(512, hidden, width, format, format, "relu2", "fp16"), gpu
            if turn % 2 == 0 or gpu == "h100":
                yield "linear", LinearProblem(4641, k, format, "fp16"), gpu
                yield "moe", MoeProblem(128, 2048, 768, format, format, "swiglu", dtype), gpu
        for n, k in (34816, 5120), (5120, 17408), (1352, 656):
            yield "mm_fp4", MmFp4Problem(n, k, dtype), gpu
        yield "fp4_quantize", QuantizeProblem(656, dtype), gpu
        yield "rms_norm", NormProblem(5120, dtype), gpu
        yield "merge_state", MergeProblem(128, dtype), gpu
        layer = AttentionProblem(32, 8, 128, 128, dtype, page_size=16)
        layers = [layer, AttentionProblem(16, 1, 64, 512, dtype, True, 1, absorbed=True, ver=3)]
        if gpu in ("h100", "b200"):
            layers += [AttentionProblem(16, 16, 192, 128), AttentionProblem(8, 2, 64, 64, "fp16", softcap=True)]
            layers += [replace(layer, fp8_kv=True, ver=3), replace(layer, page_size=1)]
        yield from (("attention", layer, gpu) for layer in layers)


def call(op: str, problem: Any, target: Target) -> None:
    """Makes calls of every size in ROWS through the op's own runner, on tensors that have no memory."""

    def new(*shape: int, dtype: torch.dtype = TORCH_DTYPES[problem.dtype]) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    other = new(1)
    if op == "linear":
        for rows, runner in product(ROWS, [linear.Runner(problem, 0)]):
            runner.run(new(rows, problem.k), other, other, None, None)
    elif op == "moe":
        for rows, experts in product(ROWS, [moe.Runner(problem, 0)]):
            routes = new(rows, 8, dtype=torch.int32), new(rows, 8)
            experts.run(new(rows, problem.hidden), (other, other, None), (other, other, None), *routes, None)
    elif op == "mm_fp4":
        for fp4, rows in product([mm_fp4.Runner(problem, 0, native) for native in {False, GATE.applies(target)}], ROWS):
            fp4.launch(new(rows, problem.k // 2, dtype=torch.uint8), other, other, other, other, None, None, None)
    elif op == "fp4_quantize":
        mm_fp4.Quantizer(problem, 0).run(new(9, problem.k), None, False, True)
    elif op == "attention" and not problem.sparse:
        options = make_options(None, True, None, None, float(problem.softcap), 0, 0, True, problem.ver)
        for rows in ROWS[::2]:
            q, qv = (new(2, rows, problem.heads, dim) for dim in (problem.head_dim, problem.value_dim))
            lead = (512, problem.page_size) if problem.page_size else (2, 4096)
            k, v = (new(*lead, problem.kv_heads, dim) for dim in (problem.head_dim, problem.value_dim))
            k, v = (each.to(torch.float8_e4m3fn) if problem.fp8_kv else each for each in (k, v))
            q = q.to(k.dtype) if problem.fp8_q else q
            pages = new(2, 256, dtype=torch.int32) if problem.page_size else None
            inputs = Inputs(q, k, v, qv if problem.absorbed else None, *[None] * 4, pages, *[None] * 4)
            attention.Call(inputs, options, None).run(inputs, None)


def launches_of(op: str, problem: Any, target: Target) -> list[str]:
    launches = []

    def load(kernel: Kernel, program: Program, *_: object) -> None:
        kernel.program = program

    def launch(kernel: Kernel, grid: int, stream: int, arguments: Any) -> None:
        packed = struct.pack("".join(kernel.program.codes), *arguments)
        launches.append(f"{settings_of(kernel.program)} grid={grid} arguments={digest(packed.rstrip(bytes(1)))}")

    for remembered in (attention._target, attention._load, tensor_map.matrix_map, tensor_map.tensor_map):
        remembered.cache_clear()
    with (
        patch.multiple(Kernel, __init__=load, launch=launch),
        patch.object(driver, "device_target", lambda device: target),
        patch.object(tensor_map, "encode", lambda *shape: digest(repr(shape[2:]).encode()).encode()),
        patch.object(attention, "_is_admitted", lambda device: True),
        patch.multiple(attention, current_stream=abs),
        patch("nvrtc_kernels.ops.attention.launch.TICKET", 1),
        patch.multiple(linear, current_stream=abs, TICKET=1),  # each process draws its own
        patch.multiple(moe, current_stream=abs),
        patch.multiple(mm_fp4, current_stream=abs),
    ):
        call(op, problem, target)
    return launches


def settings_of(program: Program) -> str:
    sizes = f"threads={program.threads} shared={program.shared_bytes}"
    return f"{program.name} {program.label} {sizes} pdl={program.pdl}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def code_digest(cubin: bytes) -> str:
    """Of its machine code and that code's constants. The rest has the names of the source's constants in it."""
    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    return digest(b"".join(each.data() for each in sections if re.match(r"\.text\.|\.nv\.constant[23]", each.name)))


def title(op: str, problem: Any, gpu: str) -> str:
    return " ".join(map(str, (op, *astuple(problem), gpu)))


def record(path: Path, plans: bool, ops: list[str]) -> None:
    found: dict[str, dict[str, Any]] = {"plans": {}, "cubins": {}}
    for op, problem, gpu in dict.fromkeys(preset_requests() if plans else ()):
        programs = OPS[op].all_programs(problem, gpu_target(gpu))
        found["plans"][title(op, problem, gpu)] = [
            *map(settings_of, programs),
            *launches_of(op, problem, gpu_target(gpu)),
        ]
    slots = {
        f"{program.name} #{index} of {title(op, problem, gpu)}": Slot(program)
        for op, problem, gpu in compiled_requests()
        if op in ops
        for index, program in enumerate(OPS[op].all_programs(problem, gpu_target(gpu)))
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        hashes = pool.map(lambda slot: code_digest(slot.obtain()[0].image), slots.values())
        found["cubins"] = dict(zip(slots, hashes, strict=True))
    path.write_text(json.dumps(found, indent=0))
    print(f"{len(found['plans'])} plans and {len(found['cubins'])} cubins")


def compare(before: Path, after: Path) -> bool:
    """Only what both records have is compared, so a new format or a partial record is no difference."""
    old, new = (json.loads(path.read_text()) for path in (before, after))
    same = True
    for section in ("plans", "cubins"):
        shared = [key for key in old[section] if key in new[section]]
        changed = [key for key in shared if old[section][key] != new[section][key]]
        print(*(f"changed: {key}\n" for key in changed), sep="", end="")
        totals, counts = (Counter(key.split()[0] for key in keys) for keys in (shared, changed))
        print(f"{section}: {len(shared)} compared, of {len(old[section])} before and {len(new[section])} after")
        print(*(f"  {name}: {counts[name]} of {total} changed\n" for name, total in totals.items()), sep="", end="")
        same &= not changed
    return same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    recording = verbs.add_parser("record")
    recording.add_argument("path", type=Path)
    recording.add_argument("--plans", action=argparse.BooleanOptionalAction, default=True)
    recording.add_argument("--cubins", default=",".join(OPS), help="The ops to compile, separated by commas.")
    verbs.add_parser("compare").add_argument("paths", type=Path, nargs=2)
    given = parser.parse_args()
    if given.verb == "record":
        record(given.path, given.plans, given.cubins.split(","))
    else:
        sys.exit(not compare(*given.paths))
