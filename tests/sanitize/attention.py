"""The attention kernels."""

PREFILL, DECODE, LONG = ([330, 0, 1, 70], [330, 9, 0, 400]), ([1, 1, 1], [700, 0, 33]), ([20], [1100])
LAYERS = [
    ({"dims": (192, 128), "layout": "packed", "options": {"causal": True, "sm_margin": 129}}, [PREFILL]),
    ({"dims": (128, 128), "layout": 16}, [PREFILL, DECODE, LONG]),
    ({"dims": (64, 64), "layout": 1, "options": {"window_size": (200, 0), "ver": 3}}, [PREFILL, DECODE]),
    ({"dims": (128, 128), "layout": "cache", "fp8": True}, [PREFILL, DECODE]),
    ({"dims": (64, 64), "layout": 1, "fp8": True, "fp8_q": True}, [LONG]),
    ({"dims": (64, 512), "layout": 1, "absorbed": True}, [DECODE]),
    ({"dims": (64, 512), "layout": 64, "absorbed": True, "options": {"sm_margin": 129}}, [([40, 20], [700, 70])]),
    ({"dims": (512, 512), "layout": 16}, [([70, 1], [70, 40]), DECODE]),
]
SM100_LAYER = {"dims": (64, 128), "layout": 64, "options": {"causal": True, "num_splits": 1}}


def exercise():
    import torch

    import nvrtc_kernels as nk
    from nvrtc_kernels.jit import driver
    from tests.ops.attention.test_append import check_wild_indices, sampled
    from tests.ops.attention.test_sm100 import as_sm100
    from tests.support.attention_oracle import Case, SparseCase

    def to_gpu(value):
        return value.cuda() if isinstance(value, torch.Tensor) else value

    def verify(lengths, heads, features, kind=Case, dtype=torch.float16):
        case = kind(*lengths, heads=heads, dtype=dtype, sinks=dtype, **features)
        function, tensors, given = case.arguments()
        given = {name: to_gpu(value) for name, value in given.items()}
        out, lse = function(*map(to_gpu, tensors), **given, return_softmax_lse=True)
        case.check(out.cpu(), lse.cpu())
        return out, lse

    for features, batches in LAYERS:
        for lengths in batches:
            out, lse = verify(lengths, (8, 2), features)
    assert torch.equal(nk.merge_state(out, lse.T, out, lse.T)[0].cpu(), out.cpu())
    for heads, scaled in ((64, False), (64, True), (16, True)) if driver.current_target().has.bf16 else ():
        features = {"layout": 16, "top_k": 700, "scaled": scaled, "counted": scaled}
        verify(([2, 1], [300, 9]), (heads, 1), features, SparseCase, torch.bfloat16)
    for seed in range(6):
        sampled(seed, device="cuda", page_size=16 * (seed % 2), paddings=None).verify()
    check_wild_indices("cuda", torch.float16, fp8=True)
    if driver.current_target().arch == "sm_90a":
        with as_sm100(sms=2):
            verify(([70, 1, 3, 9, 2], [300, 9, 0, 130, 5]), (4, 2), SM100_LAYER)
