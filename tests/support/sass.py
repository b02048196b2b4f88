"""A cubin's machine code, as text."""

import re
import shutil
import subprocess
import tempfile
from importlib.metadata import PackageNotFoundError, files


def nvdisasm():
    """The one in the dev extra's wheel, or else a toolkit's."""
    try:
        return str(next(path for path in files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm").locate())
    except PackageNotFoundError:
        return shutil.which("nvdisasm") or "nvdisasm"


def disassemble(image):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        return subprocess.run([nvdisasm(), "-c", file.name], capture_output=True, text=True, check=True).stdout


def miscompiled_copies(image):
    """From sm_90 on: each cp.async whose L2 policy ptxas lost, leaving a descriptor in an odd register."""
    return re.findall(r"LDGSTS.*desc\[UR\d*[13579]\].*", disassemble(image))
