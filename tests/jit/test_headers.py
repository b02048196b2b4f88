"""What users' kernels can include, and that the cache's key covers all that the compiler reads."""

import shutil

import pytest
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.jit import headers
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.custom.problem import CustomProblem, programs

KERNEL = '\nextern "C" __global__ void f(float* x) { x[0] = VALUE; }'


def slot(template, gpu="h100", **options):
    return Slot(programs(CustomProblem("f", template + KERNEL, {}, ["P"], 32, 0, **options), gpu_target(gpu))[0])


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("cuda_fp16.h", "__half2float(__hadd(x[1], x[2]))"),
        ("cuda_bf16.h", "float(__float2bfloat16(x[1]))"),
        ("cuda_fp8.h", "float(__nv_fp8_e4m3(x[1]))"),
        ("cuda_fp4.h", "float(__nv_fp4_e2m1(x[1]))"),
        ("cstdint", "std::uint8_t(x[1]) + INT16_MAX"),
        ("stdint.h", "int64_t(x[1])"),
        ("cooperative_groups.h", "cooperative_groups::this_thread_block().size()"),
        ("cub/warp/warp_reduce.cuh", "sizeof(cub::WarpReduce<float>::TempStorage)"),
    ],
)
def test_the_usual_headers_compile(header, value, empty_cache):
    entry, compiled = slot(f"#include <{header}>\n#define VALUE {value}", "t4").obtain()
    assert compiled and b".text.f\0" in entry.image


@pytest.mark.parametrize(
    "line", ['#include "outer.cuh"', '#define HEADER "outer.cuh"\n#include HEADER', "#include <outer.cuh>"]
)
def test_an_edited_header_gives_a_new_cubin(line, empty_cache, tmp_path, monkeypatch):
    (folder := tmp_path / "my headers, \N{LATIN SMALL LETTER E WITH ACUTE}").mkdir()
    monkeypatch.chdir(tmp_path if "<" in line else folder)
    (folder / "outer.cuh").write_text('#include "inner.cuh"\n')
    images = []
    for value in (1, 2, 1):
        (folder / "inner.cuh").write_text(f"#define VALUE {value}\n")
        entry, compiled = slot(line, include_folders=[str(folder)] * ("<" in line)).obtain()
        assert compiled == (entry.image not in images)
        images.append(entry.image)
    assert images[0] == images[2] != images[1]


def test_prewarm_sees_an_edited_header(empty_cache, tmp_path, monkeypatch):
    def compiled(text):
        (tmp_path / "value.cuh").write_text(text)
        kernel = nk.CustomKernel("f", '#include "value.cuh"' + KERNEL, {"x": nk.TensorArg(torch.float32, writes=True)})
        return nk.prewarm(kernel, gpu="h100").compiled

    monkeypatch.chdir(tmp_path)
    assert [compiled(f"#define VALUE {value}\n") for value in (1, 2, 1)] == [1, 1, 0]
    with pytest.raises(nk.CompileError, match=r"value\.cuh"):
        compiled("not even C\n")


def test_the_order_of_folders_and_the_options_are_in_the_key(empty_cache, tmp_path):
    folders = [str(tmp_path / name) for name in "12"]
    for name in "12":
        (tmp_path / name).mkdir()
        (tmp_path / name / "value.h").write_text(f"#define VALUE {name}\n")
    images = [slot("#include <value.h>", include_folders=each).obtain()[0].image for each in (folders, folders[::-1])]
    images += [slot("", options=[f"-DVALUE={value}"]).obtain()[0].image for value in (3, 4)]
    assert len(set(images)) == 4


def test_nvidia_s_headers_count_by_their_contents_and_not_their_place(tmp_path, monkeypatch):
    line, (_, runtime, *_) = "#include <cuda_bf16.h>", headers._installed()
    (tmp_path / "moved").mkdir()
    for name in ("cuda_bf16.h", "cuda_bf16.hpp"):
        shutil.copy(f"{runtime}/{name}", tmp_path / "moved")
    monkeypatch.setattr(headers, "_installed", lambda: [str(tmp_path / "moved")])
    before = slot(line).key
    moved = (tmp_path / "moved").rename(tmp_path / "again")
    monkeypatch.setattr(headers, "_installed", lambda: [str(moved)])
    assert slot(line).key == before
    with (moved / "cuda_bf16.hpp").open("a") as file:
        file.write("// another release\n")
    assert slot(line).key != before
