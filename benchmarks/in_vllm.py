"""Times vLLM with the plugin off and on: in_vllm.py [MODEL ...]. It needs an ordinary install of vLLM.

A model's two engines share the GPU, so both are timed in turns. All the named models start together, so name only as
many as fit. Apart from the cache's size and the limits of a batch, the engines keep their defaults.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from random_checkpoint import MODELS, write_checkpoint
from step_trace import shares

import nvrtc_kernels as nk

PARTS = {"off": "", "on": "linear,moe,attention,step"}
CONTEXT, PROMPT, STEPS, BATCHES = 1024, 2048, 64, (1, 16, 64)
TURNS = {"prefill": 15, "decode": 3}  # a prefill also waits for the host, whose speed drifts
OPTIONS: dict[str, Any] = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "gpu_memory_utilization": 0.02}
OPTIONS |= {"max_model_len": 4096, "max_num_seqs": max(BATCHES), "max_num_batched_tokens": 8192}
OPTIONS["compilation_config"] = {"cudagraph_capture_sizes": list(BATCHES)}  # no other graph would be timed
OPTIONS["worker_extension_cls"] = "step_trace.Worker"
OPTIONS |= {} if find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}
HYBRID_CACHE = 15 << 30  # a request has one large page in each of four groups of layers
PROCESSES = multiprocessing.get_context("spawn")


class Engine:
    parts, options = PARTS, OPTIONS
    cached_tokens = max(BATCHES) * (CONTEXT + STEPS + 96)  # with some further steps, and the last page

    def __init__(self, folder: Path, c: dict[str, Any]) -> None:
        from vllm import LLM, SamplingParams

        cache = self.cached_tokens * c["num_hidden_layers"] * c["num_key_value_heads"] * c["head_dim"] * 4
        self.llm = LLM(str(folder), kv_cache_memory_bytes=HYBRID_CACHE if "layer_types" in c else cache, **self.options)
        self.greedy = partial(SamplingParams, temperature=0, ignore_eos=True, detokenize=False)

    def warm_up(self) -> None:
        """Some kernels compile at their first call."""
        self.step(max(BATCHES))
        self.prefill()

    def logprobs(self) -> list[float]:
        """Of a prompt's own tokens."""
        sampling = self.greedy(max_tokens=1, prompt_logprobs=0)
        (found,) = self.llm.generate([prompt(300, 0)], sampling, use_tqdm=False)
        return [next(iter(step.values())).logprob for step in found.prompt_logprobs[1:]]

    def prefill(self) -> dict[str, float]:
        def seconds(seed: int) -> float:
            request, start = prompt(PROMPT, seed), time.perf_counter()
            self.llm.generate([request], self.greedy(max_tokens=1), use_tqdm=False)
            return time.perf_counter() - start

        return {"first token": statistics.median([seconds(seed) for seed in range(6)][1:])}

    def step(self, batch: int) -> float:
        """The mean time of a step, once every request decodes. Their lengths are uneven."""
        engine, stamps = self.llm.llm_engine, []
        for index in range(batch):
            length = CONTEXT + (-1) ** index * (index // 2 * 16 if batch > 1 else 0)
            engine.add_request(f"{time.time_ns()}", prompt(length, index), self.greedy(max_tokens=STEPS + 32))
        while engine.has_unfinished_requests():
            if len(engine.step()) == batch:
                stamps.append(time.perf_counter())
        return (stamps[4 + STEPS] - stamps[4]) / STEPS

    def decode(self) -> dict[str, float]:
        return {f"batch {batch}": self.step(batch) for batch in BATCHES}

    def kernels(self, batch: int = 1) -> dict[str, float]:
        """Each one's microseconds in a step. The profiler slows the host from then on, so this comes last."""
        engine, steps = self.llm.llm_engine, 0
        for index in range(batch):
            engine.add_request(f"{time.time_ns()}", prompt(CONTEXT, index), self.greedy(max_tokens=48))
        while engine.has_unfinished_requests():
            if len(engine.step()) == batch and (steps := steps + 1) in (4, 20):
                (times,) = self.llm.collective_rpc("start_trace" if steps == 4 else "end_trace")
        return {name: us / 16 for name, us in times.items()}


def prompt(length: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(10, 100_000), k=length)}


def prewarm(folder: Path) -> None:
    nk.prewarm(folder)


def serve(kind: type[Engine], name: str, folder: Path, parts: str, pipe: Connection) -> None:
    """Starts at the pipe's first message, and answers each name of a method with its result until the pipe closes."""
    os.environ["NVRTC_KERNELS_ENABLE"] = parts
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"  # it would compile kernels for every number of rows
    import_module("vllm.entrypoints.llm")  # while the checkpoint is being written
    pipe.recv()
    engine = kind(folder, MODELS[name][0])
    try:
        engine.warm_up()
        pipe.send(engine.logprobs())
        while True:
            pipe.send(getattr(engine, pipe.recv())())
    except (EOFError, ConnectionError):
        pass
    finally:  # a spawned process waits for its children before `atexit` stops them
        engine.llm.llm_engine.engine_core.shutdown()


def compare(pipes: dict[str, Connection], logprobs: dict[str, list[float]]) -> dict[str, Any]:
    ms: dict[str, dict[str, list[float]]] = {side: {} for side in pipes}
    for method, turns in TURNS.items():
        for side, pipe in [*pipes.items()] * turns:
            pipe.send(method)
            for key, seconds in pipe.recv().items():
                ms[side].setdefault(key, []).append(1e3 * seconds)
    pipes["on"].send("kernels")
    kernels = pipes["on"].recv()
    found = {"parts": PARTS["on"], "ms": ms, "busy ms": sum(kernels.values()) / 1e3, "shares": shares(kernels)}
    return found | {"correlation": statistics.correlation(*logprobs.values())}


class Trial(NamedTuple):
    title: str
    model: str
    kind: type[Engine] = Engine
    compare: Callable[..., dict[str, Any]] = compare


def measure(*trials: Trial) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each title with its figures. If an engine does not start, the other trials are still timed before this raises."""
    with tempfile.TemporaryDirectory() as root:
        folders = {trial.model: Path(root, str(index)) for index, trial in enumerate(trials)}
        writers, engines = [start(write_checkpoint, *each) for each in folders.items()], []
        pipes: dict[Trial, dict[str, Connection]] = {trial: {} for trial in trials}
        try:
            for trial, own in pipes.items():
                for side, parts in trial.kind.parts.items():
                    own[side], theirs = PROCESSES.Pipe()
                    engines.append(start(serve, trial.kind, trial.model, folders[trial.model], parts, theirs))
                    theirs.close()  # so that an engine's failure ends our wait
            for writer in writers:
                writer.join()
            builders = [start(prewarm, folder) for folder in folders.values()]
            for pipe in (pipe for own in pipes.values() for pipe in own.values()):
                pipe.send("start")
            logprobs = {trial: {side: answer(pipe) for side, pipe in own.items()} for trial, own in pipes.items()}
            for builder in builders:
                builder.join()
            failed = [trial for trial in trials if None in logprobs[trial].values()]
            for trial in (trial for trial in trials if trial not in failed):
                yield trial.title, trial.compare(pipes[trial], logprobs[trial])
            if failed:
                raise RuntimeError(f"an engine did not start for {', '.join(trial.title for trial in failed)}")
        finally:
            for pipe in (pipe for own in pipes.values() for pipe in own.values()):
                pipe.close()
            for engine in engines:  # each stops vLLM's own processes, which hold the GPU's memory
                engine.join()


def answer(pipe: Connection) -> Any:
    """None if the engine has ended."""
    with contextlib.suppress(EOFError, ConnectionError):
        return pipe.recv()


def start(function: Any, *arguments: Any) -> Any:
    (process := PROCESSES.Process(target=function, args=arguments)).start()
    return process


def main(names: Sequence[str]) -> None:
    for group in [names] if names else [[name] for name in MODELS]:
        print(json.dumps(dict(measure(*(Trial(name, name) for name in group)))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"Some of: {', '.join(MODELS)}. Default: each.")
    names = parser.parse_args().models
    if unknown := set(names) - MODELS.keys():
        parser.error(f"unknown model {unknown.pop()!r}")
    main(names)
