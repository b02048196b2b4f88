"""The norm."""


def exercise():
    import torch

    from tests.ops.test_rms_norm import check

    for k in (72, 2880, 16392):
        check(k, 19, torch.float16, "cuda")
