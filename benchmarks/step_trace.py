"""Where a decode step's time on the GPU goes, from a trace inside vLLM's worker."""

import json
import re
import tempfile
from collections import Counter

import torch

KINDS = {  # by a kernel's name; the first match counts
    "Attention": r"attention|flash::|FlashAttn|merge_state",
    "Router": r"^router|topkGating|topk_softmax",
    "Linear layers and experts": r"^linear|^moe|^fp8_quantize|humming|cutlass_3x|scaled_mm",
    "16-bit matmuls": r"nvjet|gemm(?!a)|gemv|splitKreduce",
    "Delta net": r"gdn|delta|conv",
    "Norms": r"norm|rsqrt|triton_red|triton_per",
    "Rotary and cache": r"rotary|rope|reshape_and_cache",
    "Other": "",
}


class Worker:
    """vLLM mixes this into its worker."""

    def start_trace(self) -> None:
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def end_trace(self) -> dict[str, float]:
        """By kernel, the microseconds by which it extends the GPU's busy time. With PDL, kernels overlap."""
        torch.cuda.synchronize()
        self._trace.stop()
        with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
            self._trace.export_chrome_trace(file.name)
            with open(file.name) as written:
                events = [each for each in json.load(written)["traceEvents"] if each.get("cat") == "kernel"]
        times, busy = Counter(), 0
        for event in sorted(events, key=lambda each: each["ts"]):
            end = event["ts"] + event["dur"]
            times[event["name"][:100]] += max(0, end - max(event["ts"], busy))
            busy = max(busy, end)
        return dict(times)


def shares(times: dict[str, float]) -> dict[str, float]:
    found = dict.fromkeys(KINDS, 0.0)
    for name, time in times.items():
        found[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += time / sum(times.values())
    return found
