"""What a plugin preloads, noted where it is the same with and without a GPU."""

from dataclasses import asdict

from nvrtc_kernels.integrations.engines import attention, layers

preloaded = []


def note(entry):
    if entry not in preloaded:
        preloaded.append(entry)


def note_weights(w, w_down=None, *, activation="swiglu", batch_invariant=False):
    common = {"dtype": {"torch.bfloat16": "bf16", "torch.float16": "fp16"}[str(w.dtype)]}
    common |= {"batch_invariant": batch_invariant, "input_format": w.input_format}
    if w_down is None:
        note(["linear", {"n": w.shape[0], "k": w.shape[1], "format": w.format} | common])
    else:
        sizes = dict(zip(("experts", "hidden", "width"), w_down.shape, strict=True))
        note(["moe", sizes | {"up_format": w.format, "down_format": w_down.format, "activation": activation} | common])


layers.preload = note_weights
attention.load_problem = lambda problem: note(["attention", asdict(problem)])


def report(model):
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    return {"preloaded": preloaded, "ours": [name for name, method in methods.items() if hasattr(method, "ours")]}
