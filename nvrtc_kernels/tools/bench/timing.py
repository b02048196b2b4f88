"""Device time per call as an engine sees it, and host time per eager call."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch

from ...quant.formats import ceil_div

Call = Callable[[], object]
# Calls rotate over at least this many bytes of weights, so that none finds its weights in L2.
ROTATED_BYTES = 300_000_000
_LONGEST_REST = 0.4


def copies_for(nbytes: int) -> int:
    return min(max(2, ceil_div(ROTATED_BYTES, nbytes)), 2048)


def _captured(calls: Sequence[Call], between: Call | None = None) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # whatever a first call sets up stays out of the graph
        graph.capture_begin()
        for call in calls:
            call()
            if between:
                between()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def graph_us(calls: Sequence[Call], *, at_least: int = 24, between: Call | None = None, replays: int = 9) -> float:
    """Median microseconds per call over replays of one CUDA graph of back-to-back calls, `between` included."""
    calls = list(calls) * ceil_div(at_least, len(calls))
    graph = _captured(calls, between)

    def replay_us() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    # Heavy work makes the card lower its clocks for a while. A rest keeps one contender's heat from slowing the next.
    time.sleep(min(_LONGEST_REST, 4 * replays * replay_us() / 1e6))
    graph.replay()
    return statistics.median(replay_us() for _ in range(replays)) / len(calls)


def queued_us(calls: Sequence[Call], replays: int) -> float:
    """graph_us() in a hurry. The replays queue behind an untimed one, so a short graph never waits for the host."""
    graph, marks = _captured(calls), [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times = [float(start.elapsed_time(end)) for start, end in pairwise(marks)]
    time.sleep(min(_LONGEST_REST, sum(times) / 1e3))
    return 1e3 * statistics.median(times) / len(calls)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def host_us(calls: Sequence[Call], repeats: int = 300) -> list[float]:
    """Median host microseconds of each eager call. They take turns, since the host's speed drifts."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(15):
        for call, samples in zip(calls, times, strict=True):
            torch.cuda.synchronize()  # the launch queue then has room for every repeat
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            samples.append((time.perf_counter() - start) / repeats * 1e6)
    torch.cuda.synchronize()
    return [statistics.median(samples) for samples in times]
