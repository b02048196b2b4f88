"""Every linear kernel."""

LAYERS = [
    (1352, 672, "nvfp4"),
    (41, 4112, "fp8"),
    (1352, 672, "fp8_block"),
    (200, 672, "mxfp4"),
    (1352, 640, "int4_g128_zp"),
    (41, 672, "int8_g32_f32"),
]


def exercise():
    import torch

    import nvrtc_kernels as nk
    from tests.support.oracle import random_weight

    for n, k, format in LAYERS:
        stored, bias = random_weight(n, k, format), torch.randn(n)
        w = stored.pack(torch.float16).to("cuda")
        for m, invariant in ((3, False), (13, False), (19, False), (40, False), (1100, False), (40, True)):
            x = torch.randn(m, k, dtype=torch.float16)
            y = nk.linear(x.cuda(), w, bias.cuda(), batch_invariant=invariant)
            stored.check(y.cpu(), x, bias, batch_invariant=invariant)
