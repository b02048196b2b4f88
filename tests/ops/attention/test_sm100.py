"""The SM100 attention kernel, as far as it can be tested without that GPU.

Its cubins are inspected, and its body runs on the CPU and on Hopper with stand-ins for the tcgen05 instructions.
"""

import contextlib
import re
from dataclasses import replace
from itertools import product

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.compiler import compile_source
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.jit.target import SHARED_BYTES, Target
from nvrtc_kernels.jit.upkeep import resources
from nvrtc_kernels.ops.attention import runner
from nvrtc_kernels.ops.attention.plan import plan, programs
from nvrtc_kernels.ops.attention.problem import AttentionProblem
from nvrtc_kernels.ops.attention.tilings import Tcgen05
from tests.ops.attention.test_on_host import forget_kernels, on_host
from tests.ops.attention.test_results import HEADS, RAGGED, grid_cases
from tests.support.attention_oracle import Case
from tests.support.hopper_harness import blackwell_gpu
from tests.support.host_harness import KernelFault
from tests.support.sass import disassemble

WRONG_FIELDS = {
    "swizzle": ("kSwizzle128 = 2", "kSwizzle128 = 4"),
    "stride": ("kEightRows = 8 * 128", "kEightRows = 4 * 128"),
    "atom distance": ("matrix_descriptor(address, 128 * tile_rows)", "matrix_descriptor(address, 64 * tile_rows)"),
    "transposition": ("b_is_n_major << 16", "0 << 16"),
    "type": ("kType << 7", "0 << 7"),
}
MISSING_WAITS = {
    "probabilities": ("acquire(&own.values_done, ~step % 2);", ""),
    "scores": ("acquire(&cta.handovers[0].scores_read, step.count % 2);", ";"),
    "stores": ("tcgen05_wait_st();\n      release(&own.values_ready);", "release(&own.values_ready);"),
}


def gated_program(problem, arch="sm_100a"):
    target = Target(arch, 148, SHARED_BYTES[arch])
    return plan(problem, target).gated_prefill.variant(problem, target).program


def planting(right, wrong):
    def plant(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    return plant


def rising(case):
    """Later keys score higher, so offsets keep moving and the accumulators need correcting."""
    for kv in case.kv:
        kv[..., : case.dims[0]] *= torch.linspace(0.05, 1.5, len(kv), device=case.device).view(-1, 1, 1)
    return case


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize(
    "problem",
    [
        AttentionProblem(16, 16, 192, 128),
        AttentionProblem(32, 8, 128, 128, page_size=16),
        AttentionProblem(24, 4, 64, 64, "fp16", page_size=64, softcap=True),
    ],
    ids=lambda problem: f"{problem.head_dim}/{problem.value_dim}",
)
def test_cubins_hold_the_instructions_and_fit(problem, arch):
    program = gated_program(problem, arch)
    built = Slot(program).obtain()[0]
    code, used = disassemble(built.image), resources(built.metadata)
    assert all(name in code for name in ("UTCHMMA", "UTCBAR", "LDTM", "STTM", "UTMALDG", "BPT.TRAP"))
    assert not re.search(r"\bHMMA", code)
    assert used["spill_bytes"] == 0 and not re.search("warning|ignored", built.metadata.log)
    assert program.shared_bytes <= 232_448  # static_asserts hold the kernel to this, and to 512 columns
    # Growing waits for ever unless the other warpgroups give up enough of what they started with.
    grown, *shrunk = (int(count, 16) for count in re.findall(r"USETMAXREG\S+ (?:UP\d, )?(0x\w+)", code))
    assert used["registers"] == 128 and len(shrunk) == 2 and 2 * grown + sum(shrunk) <= 4 * 128
    assert program in programs(problem, program.target)


def test_a_plan_too_large_for_tensor_memory_does_not_compile():
    program = gated_program(AttentionProblem(8, 8, 64, 128))
    with pytest.raises(nk.CompileError, match="tensor memory is too small"):
        Slot(replace(program, params={**program.params, "value_dim": 192}, shared_bytes=232_448)).obtain()


def test_descriptors_are_the_isas():
    """The values are those that CuTe computes for 128 x 128 tiles."""
    known = {
        "bf16": {
            "k_major(0)": "0x4000404000010000",
            "k_major(0x38400)": "0x4000404000013840",
            "n_major(0, 128)": "0x4000404004000000",
            "16 * k_major_step(5, 128)": "128 * 128 + 32",
            "16 * n_major_step(3)": "3 * 2048",
            "instruction_descriptor(128, false)": "0x08200490",
            "instruction_descriptor(128, true)": "0x08210490",
        },
        "fp16": {"instruction_descriptor(128, false)": "0x08200010"},
    }

    def check(dtype, edit=lambda source: source):
        program = gated_program(AttentionProblem(8, 8, 128, 128, dtype))
        parts = [render(replace(program, template="attention/tcgen05_descriptors.cu.j2"))]
        parts += [f"static_assert({call} == {value});" for call, value in known[dtype].items()]
        compile_source(edit("\n".join([*parts, 'extern "C" __global__ void probe() {}'])), "probe", program.target)

    check("bf16"), check("fp16")
    for fault in WRONG_FIELDS.values():
        with pytest.raises(nk.CompileError, match="static assertion failed"):
            check("bf16", planting(*fault))


@pytest.mark.parametrize(
    "change",
    [{"ver": 3}, {"head_dim": 256}, {"value_dim": 96}, {"page_size": 1}, {"fp8_kv": True}, {"absorbed": True}],
    ids=str,
)
def test_other_layers_have_only_the_portable_kernel(change):
    problem, target = AttentionProblem(16, 1, 64, 128), Target("sm_100a", 148, 232_448)
    assert {"attention_tcgen05", "attention_mma"} <= {program.name for program in programs(problem, target)}
    assert "attention_tcgen05" not in {program.name for program in programs(replace(problem, **change), target)}


@pytest.mark.parametrize(
    ("tiling", "features"),
    [
        (Tcgen05(96, soft_exp=4), {"dims": (192, 128), "heads": (3, 1), "sinks": torch.float32}),
        (Tcgen05(128), {"dims": (64, 64), "heads": (2, 2), "layout": 16, "dtype": torch.float16}),
    ],
    ids=["192/128", "64/64"],
)
def test_kernel_matches_fp64_on_the_host(tiling, features, tmp_path):
    with on_host("sm_100a", tmp_path, tiling, sms=2):
        rising(Case([90, 0, 1, 5], [300, 9, 0, 3], **features, options={"causal": True}, spread=6)).verify()
        Case([70], [260], **features, options={"window_size": (21, 3), "softmax_scale": -0.2}).verify()


@pytest.mark.parametrize("name", MISSING_WAITS)
def test_a_missing_wait_is_caught_on_the_host(name, tmp_path):
    harness = on_host("sm_100a", tmp_path, Tcgen05(64), edit=planting(*MISSING_WAITS[name]))
    with harness, pytest.raises(KernelFault, match=r"overtakes|unordered|too many arrivals"):
        Case([9], [200], (1, 1), (64, 128)).verify()


@contextlib.contextmanager
def as_sm100(arch="sm_100a", sms=132, **options):
    """Checks that every call took the tcgen05 kernel."""
    forget_kernels()
    try:
        with blackwell_gpu(arch, sms, **options):
            yield
            launches = [launch for call in runner._calls.values() if not call.is_empty for launch in call.launches]
            assert {launch.kernel.program.name for launch in launches} == {"attention_tcgen05"}
    finally:
        forget_kernels()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (128, 64), (192, 128)], ids=str)
def test_grid_on_hopper(dims, heads):
    """The attention grid's lengths up to 640: 78 cases each."""
    with as_sm100():
        for case in grid_cases(dims, heads, 4, torch.bfloat16, longest=640):
            case.verify(num_splits=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "dims", "layout", "dtype", "options"),
    [
        ("sm_100a", (192, 128), "packed", torch.float16, {"causal": True}),
        ("sm_100a", (128, 128), 16, torch.bfloat16, {"causal": True, "softcap": 30.0}),
        ("sm_103a", (192, 128), 64, torch.bfloat16, {"attention_chunk": 100}),
        ("sm_103a", (64, 64), "cache", torch.float16, {}),
    ],
    ids=str,
)
def test_many_tiles_per_cta_on_hopper(arch, dims, layout, dtype, options):
    with as_sm100(arch, sms=3):
        for lengths, spread in product((RAGGED, ([300], [500])), (1, 6)):
            rising(Case(*lengths, (4, 2), dims, layout, dtype, "cuda", options, spread=spread)).verify(num_splits=1)


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths_on_hopper():
    case = Case([200, 60], [400, 300], (4, 2), (128, 128), 16, device="cuda", options={"causal": True, "num_splits": 1})
    function, tensors, given = case.arguments()
    graph = torch.cuda.CUDAGraph()
    with as_sm100(sms=2):
        with torch.cuda.graph(graph):
            out = function(*tensors, **given)
        for lengths in ([400, 300], [1, 0], [257, 128]):
            given["cache_seqlens"].copy_(case.ints(lengths))
            out.fill_(torch.nan), graph.replay()
            shorter = replace(case, k_lengths=lengths)
            shorter.q, shorter.kv = case.q, [kv[:length] for kv, length in zip(case.kv, lengths, strict=True)]
            shorter.check(out)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRONG_FIELDS)
def test_a_wrong_descriptor_is_caught_on_hopper(name):
    with as_sm100(edit=planting(*WRONG_FIELDS[name])), pytest.raises(AssertionError, match="upstream rule"):
        Case([150], [150], (2, 1), (128, 128), device="cuda").verify(num_splits=1)
