"""The four-bit kernels; on Hopper, SM120's too, through its stand-in."""

LAYERS = [(137, 1392), (1352, 672)]


def run_layers():
    import torch

    import nvrtc_kernels as nk
    from tests.support.fp4_oracle import arguments, product, quantized, random_alpha, random_operand, swizzled
    from tests.support.oracle import assert_rounded

    for n, k in LAYERS:
        b, alpha = random_operand(n, k), random_alpha(k)
        for m in (3, 13, 40, 1100 if k < 1000 else 130):
            x = 500 * torch.randn(m, k, dtype=torch.float16)
            a = quantized(x, 1)
            assert torch.equal(nk.fp4_quantize(x.cuda())[1].cpu(), swizzled(a.scales, 0))
            y = nk.mm_fp4(*(tensor.cuda() for tensor in arguments(a, b)), alpha.cuda())
            assert_rounded(y.cpu(), product(a, b, alpha))


def exercise():
    from nvrtc_kernels.jit.driver import current_target
    from nvrtc_kernels.ops.mm_fp4.runner import runner_for
    from tests.support.hopper_harness import blackwell_gpu

    run_layers()
    if current_target().arch == "sm_90a":
        runner_for.cache_clear()
        del LAYERS[1:]  # the stand-in is slow
        with blackwell_gpu("sm_120a", 2):
            run_layers()
