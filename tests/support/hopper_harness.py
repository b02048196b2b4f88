"""Runs Blackwell kernels on Hopper, with the files in hopper/ in place of the instructions that Hopper lacks.

That tests a kernel around an instruction, with real copies and barriers, but not our reading of the instruction.
"""

import contextlib
from dataclasses import replace
from pathlib import Path

import pytest

from nvrtc_kernels.jit import driver, launch, settings
from nvrtc_kernels.jit.cache import Slot
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.jit.target import SHARED_BYTES, Target, gpu_target

STAND_INS = Path(__file__).parent / "hopper"


def on_hopper(program, edit=lambda source: source):
    """The same kernel body as a program for Hopper."""
    source = edit(render(program, STAND_INS))
    return replace(program, template=source, params={}, inline=True, target=gpu_target("h100"))


@contextlib.contextmanager
def blackwell_gpu(arch, sms, *, edit=lambda source: source, unvalidated=True):
    """Makes the GPU claim this architecture. The caller must clear whatever its op remembers of earlier calls."""
    if driver.device_target(0).arch != "sm_90a":
        pytest.skip("the stand-ins need Hopper")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "device_target", lambda device: Target(arch, sms, SHARED_BYTES[arch]))
        patch.setattr(launch, "Slot", lambda program: Slot(on_hopper(program, edit)))
        patch.setenv("NVRTC_KERNELS_UNVALIDATED", ",".join(settings.GATED) if unvalidated else "")
        yield
