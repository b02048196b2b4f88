"""Milliseconds that each plugin adds to an engine's start while it is off: importing and calling it."""

import json
import os
import statistics
import subprocess
import sys

# An engine has imported these, and lists the entry points whether or not ours are installed.
CHILD = """
import os, time, typing
from importlib.metadata import entry_points
(plugin,) = entry_points(group={group!r}, name="nvrtc_kernels")
start = time.perf_counter()
plugin.load()()
print(1e3 * (time.perf_counter() - start))
"""


def measure(group: str, runs: int = 21) -> dict[str, float]:
    env = {name: value for name, value in os.environ.items() if name != "NVRTC_KERNELS_ENABLE"}
    command = [sys.executable, "-c", CHILD.format(group=group)]
    times = [float(subprocess.check_output(command, env=env)) for _ in range(runs)]
    return {"median": statistics.median(times), "most": max(times)}


if __name__ == "__main__":
    print(json.dumps({group: measure(group) for group in ("vllm.general_plugins", "sglang.srt.plugins")}, indent=2))
