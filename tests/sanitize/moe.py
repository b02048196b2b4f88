"""The experts' kernels."""

LAYERS = [
    (352, 672, "nvfp4", "swiglu"),
    (208, 144, "fp8_block", "relu2"),
    (384, 96, ("int4_g128_zp", "int4_g32"), "swiglu_oai"),
]


def exercise():
    import torch

    import nvrtc_kernels as nk
    from nvrtc_kernels.jit.driver import current_target
    from tests.support.oracle import random_experts, random_routes

    torch.manual_seed(0)
    terms = {"limit": 1.5, "biases": (torch.float16, torch.float32)}
    for hidden, width, format, activation in LAYERS:
        layer = random_experts(8, hidden, width, format, activation, **(terms if activation == "swiglu_oai" else {}))
        packed = [w.to("cuda") for w in layer.pack(torch.float16)]
        options = {name: each.cuda() if torch.is_tensor(each) else each for name, each in layer.options.items()}
        for tokens in (1, 5, 30, 80, 200, 600):
            x = torch.randn(tokens, hidden, dtype=torch.float16)
            ids, weights = random_routes(tokens, 2, 8, absent=0.1)
            y = nk.moe(x.cuda(), *packed, ids.cuda(), weights.cuda(), **options)
            layer.check(y.cpu(), x, ids, weights)
    for format in ("fp8", "fp8_block", "nvfp4") if current_target().has.fp8_mma else ():
        layer, x = random_experts(3, 272, 128, format, "swiglu"), torch.randn(220, 272, dtype=torch.float16)
        packed = [w.to("cuda") for w in layer.pack(x.dtype, input_format="fp8")]
        ids, weights = random_routes(len(x), 2, 3, absent=0.1)
        layer.check_fp8(nk.moe(x.cuda(), *packed, ids.cuda(), weights.cuda()).cpu(), x, ids, weights)
