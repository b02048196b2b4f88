"""Every linear kernel."""

LAYERS = [
    (1352, 672, "nvfp4"),
    (41, 4112, "fp8"),
    (1352, 672, "fp8_block"),
    (200, 672, "mxfp4"),
    (1352, 640, "int4_g128_zp"),
    (41, 672, "int8_g32_f32"),
]
# With FP8 activations. On Hopper, the last two share tiles by stream-K.
FP8_CALLS = [
    (1352, 672, "fp8", 40),
    (1352, 672, "fp8_block", 300),
    (200, 672, "fp8_block_64x32", 40),
    (41, 4112, "nvfp4", 130),
    (1352, 640, "int4_g128_zp", 130),
    (9000, 4096, "fp8", 256),
    (9000, 4096, "fp8_block", 256),
]


def exercise():
    import torch

    import nvrtc_kernels as nk
    from nvrtc_kernels.jit.driver import current_target
    from tests.support.oracle import assert_fp8_sums, random_weight

    for n, k, format in LAYERS:
        stored, bias = random_weight(n, k, format), torch.randn(n)
        w = stored.pack(torch.float16).to("cuda")
        for m, invariant in ((3, False), (13, False), (19, False), (40, False), (1100, False), (40, True)):
            x = torch.randn(m, k, dtype=torch.float16)
            y = nk.linear(x.cuda(), w, bias.cuda(), batch_invariant=invariant)
            stored.check(y.cpu(), x, bias, batch_invariant=invariant)
    for n, k, format, m in FP8_CALLS if current_target().has.fp8_mma else ():
        stored, x = random_weight(n, k, format), torch.randn(m, k, dtype=torch.float16)
        y = nk.linear(x.cuda(), stored.pack(x.dtype, input_format="fp8").to("cuda"))
        assert_fp8_sums(y.cpu(), stored.linear_fp8(x))
