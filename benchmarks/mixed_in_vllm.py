"""Times vLLM with and without our attention, while prompts arrive beside long decodes. Both have our other parts."""

import json
import random
import statistics
import time
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import in_vllm
from in_vllm import prompt

CONTEXTS = [round(1000 * 32 ** (index / 11)) for index in range(12)]  # up to 32,000
STEPS, TURNS = 160, 6


class Engine(in_vllm.Engine):
    parts = {"off": "linear,step", "on": "linear,step,attention"}  # noqa: RUF012
    # The long prompts are computed once, and then found in the prefix cache.
    options = in_vllm.OPTIONS | {"max_model_len": 32768, "enable_prefix_caching": True}
    # vLLM's default graphs reach 512 tokens too, in finer steps that take far longer to capture.
    options |= {"compilation_config": {"cudagraph_capture_sizes": [16, 24, 64, 128, 192, 256, 384, 512]}}
    cached_tokens = sum(CONTEXTS) + 60_000
    turn = 0

    def warm_up(self) -> None:
        self.mixed(24)

    def mixed(self, steps: int = STEPS) -> list[float]:
        """The milliseconds between a long decode's tokens. Every fourth step, on average, a prompt arrives."""
        self.turn += 1
        engine, draw, stamps = self.llm.llm_engine, random.Random(self.turn), []
        names = {f"long {self.turn} {index}": prompt(length, index) for index, length in enumerate(CONTEXTS)}
        for name, request in names.items():
            engine.add_request(name, request, self.greedy(max_tokens=steps + 64))
        while len(stamps) < steps + 5:
            if sum(output.request_id in names for output in engine.step()) == len(names):
                stamps.append(time.perf_counter())
                if draw.random() < 0.25:
                    request = prompt(round(32 * 64 ** draw.random()), draw.getrandbits(60))
                    engine.add_request(f"{time.time_ns()}", request, self.greedy(max_tokens=16))
        engine.abort_request(list(names))
        while engine.has_unfinished_requests():
            engine.step()
        return [1e3 * (end - start) for start, end in pairwise(stamps[4:])]


def compare(pipes: dict[str, Connection], logprobs: dict[str, list[float]]) -> dict[str, Any]:
    ms: dict[str, list[float]] = {side: [] for side in pipes}
    for side, pipe in [*pipes.items()] * TURNS:
        pipe.send("mixed")
        ms[side] += pipe.recv()
    figures = {"mean": statistics.mean, "median": statistics.median}
    figures["99th percentile"] = lambda times: statistics.quantiles(times, n=100)[-1]
    found = {side: {name: figure(times) for name, figure in figures.items()} for side, times in ms.items()}
    return {"ms": found, "correlation": statistics.correlation(*logprobs.values())}


TRIAL = in_vllm.Trial("mixed in vllm", "Llama-3.1-8B AWQ", Engine, compare)

if __name__ == "__main__":
    print(json.dumps(dict(in_vllm.measure(TRIAL))))
