"""The SM100 attention kernel against the portable one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ...jit import driver
from ...ops.attention.call import Inputs, Options, make_options
from ...ops.attention.checks import describe
from ...ops.attention.plan import plan
from ...ops.attention.runner import Call
from ...ops.attention.tilings import Tiling
from .comparison import Comparison

_LSE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Case:
    name: str
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    heads: tuple[int, int]
    dims: tuple[int, int]
    window: tuple[int, int] = (-1, 0)
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 0
    softcap: float = 0.0
    sinks: bool = False
    sms: int = 4096  # few of them make each CTA take many tiles
    timed: bool = False


_RAGGED = (130, 1, 0, 77, 600, 3), (130, 700, 40, 0, 731, 2)
CASES = (
    Case("one tile", (200,), (200,), (1, 1), (128, 128)),
    Case("ragged", *_RAGGED, (6, 6), (192, 128), sinks=True, sms=5),
    Case("ragged, no mask", *_RAGGED, (6, 2), (128, 128), (-1, -1), torch.float16),
    Case("ragged, window", *_RAGGED, (8, 1), (64, 64), (100, 20), sms=3),
    Case("pages of 16, softcap", *_RAGGED, (8, 2), (128, 64), page_size=16, softcap=30.0),
    Case("pages of 64", *_RAGGED, (4, 4), (192, 128), dtype=torch.float16, page_size=64),
    Case("1 x 2048", (2048,), (2048,), (32, 32), (192, 128), timed=True),
    Case("8 x 1024 to 1920", *(tuple(range(1024, 2048, 128)),) * 2, (32, 32), (192, 128), timed=True),
    Case("1 x 8192", (8192,), (8192,), (32, 32), (192, 128), timed=True),
    Case("1 x 8192", (8192,), (8192,), (32, 8), (128, 128), timed=True),
    Case("1 x 8192", (8192,), (8192,), (64, 8), (64, 64), timed=True),
)


def compare(device: int) -> Iterator[Comparison]:
    target = driver.device_target(device)
    for case in CASES:
        inputs = _inputs(case, torch.device("cuda", device))
        margin = max(0, target.sms - case.sms)
        options = make_options(None, False, case.window, 0, case.softcap, 1, margin, not case.timed, 4)
        kernels = plan(describe(inputs, options, None)[0], target)
        assert kernels.gated_prefill, f"{case} is not a call for the gated kernel"
        contenders = [_Contender(inputs, options, tiling) for tiling in (kernels.gated_prefill, kernels.prefill)]
        name = "{}, {}/{} heads of {}/{}".format(case.name, *case.heads, *case.dims)
        native, portable = (partial(each.result, 0, poison=not case.timed) for each in contenders)
        # Each kernel rounds the probabilities and the output once, and their offsets differ.
        yield Comparison(name, native, portable, 4 * torch.finfo(case.dtype).eps + bool(case.softcap) / 64, case.timed)
        if not case.timed:
            native, portable = (partial(each.result, 1, poison=True) for each in contenders)
            yield Comparison(f"{name}: LSE", native, portable, _LSE_TOLERANCE)


class _Contender:
    def __init__(self, inputs: Inputs, options: Options, tiling: Tiling) -> None:
        self.inputs = inputs
        self.out = inputs.q.new_full((*inputs.q.shape[:-1], inputs.v.shape[-1]), torch.nan)
        self.call = Call(inputs, options, self.out, tiling)

    def result(self, which: int, poison: bool) -> Tensor:
        result = self.call.run(self.inputs, self.out.fill_(torch.nan) if poison else self.out)[which]
        assert result is not None
        return result


def _inputs(case: Case, device: torch.device) -> Inputs:
    """Later keys score higher, so the accumulators need rescaling. NaN follows the last key."""
    (heads, kv_heads), (d, dv), batch = case.heads, case.dims, len(case.keys)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    q = (1 if case.timed else 4) * torch.randn(sum(case.queries), heads, d, device=device, dtype=case.dtype)
    room = [length + -length % case.page_size if case.page_size else length for length in case.keys]
    starts = [0, *accumulate(room)]
    kv = torch.full((starts[-1] + (case.page_size or 3), kv_heads, d + dv), torch.nan, device=device, dtype=case.dtype)
    for start, length in zip(starts, case.keys, strict=False):
        own = kv[start : start + length].normal_()
        if not case.timed:
            own[..., :d] *= torch.linspace(0.05, 1.5, length, device=device).view(-1, 1, 1)
    given = dict.fromkeys(Inputs._fields) | {"q": q, "cu_seqlens_q": ints([0, *accumulate(case.queries)])}
    if case.page_size:
        kv = kv.view(-1, case.page_size, kv_heads, d + dv).flip(0)
        pages = ints(starts[:batch])[:, None] // case.page_size + ints(range(max(room) // case.page_size))
        given |= {"page_table": (len(kv) - 1 - pages).clamp(min=0), "seqused_k": ints(case.keys)}
    else:
        given["cu_seqlens_k"] = ints(starts)
    if case.sinks:
        given["sinks"] = torch.randn(heads, device=device)
    return Inputs._make((given | {"k": kv[..., :d], "v": kv[..., d:]}).values())
