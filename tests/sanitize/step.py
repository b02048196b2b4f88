"""The activation, rotary and router kernels, gated epilogues, and the norms that join a linear layer."""


def exercise():
    import torch

    import nvrtc_kernels as nk
    from nvrtc_kernels.jit.driver import current_target
    from tests.ops import test_router as router
    from tests.ops.linear import test_normed
    from tests.ops.linear.test_gated import activated, relative
    from tests.ops.test_step import FORMS, check_activation, check_rotary
    from tests.support.oracle import random_weight

    check_activation("swiglu", 9, 264, torch.float16, "cuda")
    for form in FORMS:
        check_rotary(form, 7, torch.float16, "cuda")
    for name, tokens in (("odd", 800), ("deepseek-v2", 3)):
        x, *rest = *router.tensors_of(name, tokens, torch.float16, "cuda"), router.ROUTERS[name][-1]
        router.check(*router.routed(x, *rest), x, *rest)
    for name in ("by token", "narrow"):
        test_normed.check(name, [41], torch.float16, "cuda")
    if current_target().has.bf16:
        three = test_normed.Three(("nvfp4", "fp8"), (4112, 592, 162), 13, torch.bfloat16, "cuda")
        three.check(three.run())
    for format, inputs, m in (("nvfp4", None, 3), ("nvfp4", None, 2100), ("fp8_block", "fp8", 2100)):
        stored, x = random_weight(2064, 272, format), torch.randn(m, 272, dtype=torch.float16)
        y = nk.linear(x.cuda(), stored.pack(x.dtype, input_format=inputs, gated=True).to("cuda"), activation="swiglu")
        assert relative(y.cpu(), activated(stored.linear(x), "swiglu")) < (0.06 if inputs else 1e-3)
