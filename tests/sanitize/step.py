"""The activation and rotary kernels."""


def exercise():
    import torch

    from tests.ops.test_step import FORMS, check_activation, check_rotary

    check_activation("swiglu", 9, 264, torch.float16, "cuda")
    for form in FORMS:
        check_rotary(form, 7, torch.float16, "cuda")
