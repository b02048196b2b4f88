"""A format is its registration, its codec's module and its decoder. No part has a default."""

from dataclasses import replace
from itertools import product

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.plan import programs
from nvrtc_kernels.quant.formats import FORMATS
from nvrtc_kernels.quant.formats.codec import codec_of
from tests.support.pairwise import pairwise, traits

# The same bits and groups as MXFP4.
UNKNOWN = replace(FORMATS["mxfp4"], name="nf4", module="nf4")


def test_a_format_without_a_decoder_cannot_compile():
    program = programs(LinearProblem(64, 64, "mxfp4"), gpu_target("a100"))[0]
    with pytest.raises(nk.CompileError, match="gemm/formats/nf4"):
        Slot(replace(program, params=program.params | {"format": UNKNOWN})).obtain()


def test_a_format_without_a_codec_cannot_pack():
    with pytest.raises(ModuleNotFoundError, match="nf4"):
        codec_of(UNKNOWN)


def test_the_sample_of_builds_has_every_format_and_every_trait_on_every_architecture():
    archs = ["a", "b", "c"]
    pairs = pairwise(archs)
    assert {format for format, _ in pairs} == set(FORMATS)
    met = {(trait, arch) for format, arch in pairs for trait in traits(format)}
    assert met == set(product(set().union(*map(traits, FORMATS)), archs))
