"""Starts engines in processes of their own, and checks what they report."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import torch
from prompts import NEW_TOKENS, PROMPTS

from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.warmup.prewarm import Job, model_listing
from nvrtc_kernels.warmup.problems import Serving
from tests.support.twins import load, write_twin

HERE = Path(__file__).parent
ALL = "linear,moe,attention,step"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(script, jobs, folder, beside=None, **env):
    """One process for each job. `beside` names a folder of the environment with an engine's official wheel."""
    path = [*([Path(sys.prefix, beside)] if beside else []), HERE, HERE.parents[1]]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "NVRTC_KERNELS_ENABLE": ALL} | env
    results, log = [folder / f"result-{rank}.json" for rank in range(len(jobs))], folder / "log"
    with log.open("w") as file:
        processes = [
            subprocess.Popen(
                [sys.executable, HERE / script, json.dumps(job, default=str), result], env=env, stdout=file, stderr=file
            )
            for job, result in zip(jobs, results, strict=True)
        ]
        try:
            failed = any(process.wait(timeout=900) for process in processes)
        finally:
            for process in processes:
                process.kill()
    return None if failed else [json.loads(result.read_text()) for result in results], log.read_text()


def run(*arguments, **env):
    results, log = start(*arguments, **env)
    assert results, log[-8000:]
    return results


@torch.no_grad()
def assert_like_transformers(outputs, folder, same_tokens=False, slack=1):
    """Against the same model with dequantised weights, to within what bf16 costs transformers itself.

    Returns the median error.
    """
    twin = folder.with_name("twin") if folder.name == "model" else Path(f"{folder}-twin")
    twin = twin if twin.exists() else write_twin(folder, twin)
    models = [load(twin, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    tokens, found = (torch.tensor([each[key] for each in outputs]).flatten(0, 1) for key in ("tokens", "logprobs"))
    texts = [torch.tensor([prompt + each["tokens"][:-1]]) for prompt, each in zip(PROMPTS, outputs, strict=True)]
    exact, rounded = (
        torch.cat([model(text).logits[0, -NEW_TOKENS:] for text in texts]).float().log_softmax(-1) for model in models
    )
    errors, rounding = ((each - exact).norm(dim=1) for each in (found, rounded))
    spread = (exact - exact.mean(1, keepdim=True)).norm(dim=1).median()
    print(f"errors: {errors.median() / spread:.4f}, at most {errors.max() / spread:.4f}; {rounding.median() / spread=}")
    # Rounding may flip a close choice of experts, which moves that one step further.
    outliers = 2 if "tiny_qwen3_moe" in folder.name else 0
    assert errors.median() / slack <= 1.5 * rounding.median() <= 0.03 * spread
    assert (errors / slack > 3 * rounding.median()).sum() <= outliers
    shortfall = exact.amax(1) - exact.gather(1, tokens[:, None])[:, 0]
    assert (shortfall <= (0 if same_tokens else 2 * (found - exact).abs().amax(1))).all()
    assert (shortfall == 0).sum() >= len(tokens) - 2 * slack
    return errors.median()


def prewarmed(folder, tp, expert_parallel=False, **serving):
    """The problems whose kernels prewarm builds, and the names that it lists for each linear shape."""
    job = Job()
    job.add_listing(
        model_listing(folder, [tp], expert_parallel, None, []), [gpu_target("h100")], Serving(**serving), []
    )
    requests = [json.loads(key) for key in job._programs]
    names = {(s["n"], s["k"], s["format"]): s["layers"] for s in asdict(job.report)["shapes"] if s["op"] == "linear"}
    return [[each["op"], each["problem"]] for each in requests], names


def assert_prewarmed(rank, folder, tp, expert_parallel=False, **serving):
    """Prewarm built all that was preloaded. Its other weights are those of transformers: unfused, or unpadded."""
    built, names = prewarmed(folder, tp, expert_parallel, **serving)
    assert rank["preloaded"] and [each for each in rank["preloaded"] if each not in built] == []
    invariant, leaves = serving.get("batch_invariant", False), {name.split(".")[-1] for name in rank["ours"]}
    for op, problem in built:
        if (
            op in ("linear", "moe")
            and problem["batch_invariant"] == invariant
            and not problem["input_format"]  # a CPU stands in for no GPU that has FP8 MMAs
            and [op, problem] not in rank["preloaded"]
            and not problem.get("gated")  # a rank packs such a layer in one of the two ways
            and [op, problem | {"gated": True, "activation": "swiglu"}] not in rank["preloaded"]
        ):
            assert op == "linear"
            listed = {name.split(".")[-1] for name in names[problem["n"], problem["k"], problem["format"]]}
            assert not listed & leaves or (listed == {"lm_head"} and problem["n"] % 64), problem
