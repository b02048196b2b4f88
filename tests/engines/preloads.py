"""What a plugin preloads, noted in place of loading it where there is no GPU, and what it launches."""

from collections import Counter
from dataclasses import asdict

import torch

from nvrtc_kernels.integrations.engines import attention, layers
from nvrtc_kernels.jit.launch import Kernel
from nvrtc_kernels.ops.linear import normed
from nvrtc_kernels.ops.rowwise import op as norm
from nvrtc_kernels.ops.rowwise import rotary

preloaded, launched, calls = [], Counter(), Counter()


def note(entry):
    if entry not in preloaded:
        preloaded.append(entry)


def note_weights(w, w_down=None, *, activation="swiglu", limit=None, has_bias=False, batch_invariant=False):
    common = {"dtype": {"torch.bfloat16": "bf16", "torch.float16": "fp16"}[str(w.dtype)]}
    common |= {"batch_invariant": batch_invariant, "input_format": w.input_format}
    if w_down is None:
        gating = {"gated": w.gated, "activation": activation if w.gated else None}
        note(["linear", {"n": w.shape[0], "k": w.shape[1], "format": w._format} | common | gating])
    else:
        sizes = dict(zip(("experts", "hidden", "width"), w_down.shape, strict=True))
        function = {"activation": activation, "limit": limit, "has_bias": has_bias}
        note(["moe", sizes | {"up_format": w._format, "down_format": w_down._format} | function | common])


def counted(kernel, *arguments, launch=Kernel.launch):
    launched[kernel.program.name] += 1
    launch(kernel, *arguments)


def count_reference(module, name_of, function="_reference"):
    reference = getattr(module, function)
    setattr(module, function, lambda *arguments: (calls.update([name_of(*arguments)]), reference(*arguments))[1])


Kernel.launch = counted
count_reference(normed, lambda *_: "linear_norm_linear", "run_norm_linear")  # the op itself keeps the original
count_reference(rotary, lambda *_: "rotary")
count_reference(norm, lambda x, weight, eps, residual, offset: "norm" if residual is None else "norm with a residual")
if not torch.cuda.device_count():  # after is_available(), vLLM could not fork
    layers.preload = note_weights
    attention.load_problem = lambda problem: note(["attention", asdict(problem)])


def report(model):
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    ours = [name for name, method in methods.items() if hasattr(method, "ours")]
    return {"preloaded": preloaded, "launched": launched, "calls": calls, "ours": ours}
