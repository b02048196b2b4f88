"""Listed layers and serving options -> the problems that serving will ask for."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from ..checkpoints.algorithms import Algorithm
from ..jit.target import Target
from ..models.attention import Attention
from ..models.layers import Experts, Layer
from ..ops.attention.problem import MAX_LENGTH, PAGE_CLASSES, AttentionProblem, MergeProblem
from ..ops.gemm.problem import LinearProblem
from ..ops.mm_fp4.problem import MmFp4Problem, QuantizeProblem
from ..ops.moe.problem import MoeProblem
from ..ops.rowwise.plan import NormProblem
from ..quant.formats import Format, dtype_name, get_format
from ..quant.inputs import FP8, check_input_format
from .engine_rule import Situation

_FP8 = ("fp8", "fp8_e4m3", "float8_e4m3fn")
_VERSIONS = (3, 4)  # of FlashAttention's interface


@dataclass(frozen=True)
class Serving:
    """Whatever picks a kernel besides the model and the GPU."""

    dtypes: Sequence[object] = ()
    batch_invariant: bool = False
    page_sizes: Sequence[int] = ()
    kv_dtypes: Sequence[object] = ()
    input_format: str | None = None
    stored_in_fp16: bool = False  # whether the checkpoint is, which engines and transformers then keep

    def __post_init__(self) -> None:
        if bad := [size for size in self.page_sizes if type(size) is not int or not 0 <= size <= MAX_LENGTH]:
            raise ValueError(f"a page size must be an integer from 0 to {MAX_LENGTH}, not {bad[0]!r}")
        check_input_format(self.input_format)
        _ = self.fp8_caches(False), [dtype_name(dtype) for dtype in self.dtypes]  # they check the other fields

    def dtypes_for(self, target: Target) -> list[str]:
        usual = dict.fromkeys([_usual_dtype(target), *["fp16"] * self.stored_in_fp16])
        return [dtype_name(dtype) for dtype in self.dtypes] or list(usual)

    def input_formats(self, formats: Sequence[Format], target: Target) -> list[str | None]:
        """Always 16 bits. FP8 too where it is asked for and possible, or where the engine plugins would choose it."""
        asked = self.input_format and all(format.takes_fp8 for format in formats)
        situation = Situation(target.capability)
        chosen = all(situation.input_format(Algorithm(format.name, activations="FP8")) for format in formats)
        return [None, FP8] if asked or chosen else [None]

    def fp8_caches(self, checkpoint_has_one: bool) -> set[bool]:
        """Whether the paged cache is FP8: one answer, or both."""
        answers: set[bool] = set()
        for name in (str(dtype).lower().removeprefix("torch.") for dtype in self.kv_dtypes or ["auto"]):
            if name not in ("auto", *_FP8, "bf16", "bfloat16", "fp16", "float16"):
                raise ValueError(f"the KV dtype must be one of auto, bf16, fp16 and fp8, not {name!r}")
            answers |= {False, checkpoint_has_one} if name == "auto" else {name in _FP8}
        return answers


def _usual_dtype(target: Target) -> str:
    return "bf16" if target.has.bf16 else "fp16"


def weight_problems(layer: Layer | Experts, serving: Serving, target: Target) -> Iterator[tuple[str, Any]]:
    names = [layer.format] if isinstance(layer, Layer) else [layer.up_format, layer.down_format]
    modes = [(False, each) for each in serving.input_formats([get_format(name) for name in names], target)]
    modes += [(True, None)] * serving.batch_invariant  # such calls keep 16 bits, whatever the weight was packed for
    for dtype, (invariant, inputs) in product(serving.dtypes_for(target), modes):
        if isinstance(layer, Layer):
            yield "linear", LinearProblem(layer.n, layer.k, layer.format, dtype, invariant, inputs)
        else:
            yield "moe", MoeProblem(**asdict(layer), dtype=dtype, batch_invariant=invariant, input_format=inputs)


def fp4_problems(layer: Layer, serving: Serving, target: Target) -> Iterator[tuple[str, Any]]:
    """nk.linear with an input_scale runs these same kernels."""
    for dtype, invariant in product(serving.dtypes_for(target), {False, serving.batch_invariant}):
        yield "mm_fp4", MmFp4Problem(layer.n, layer.k, dtype, invariant)
        yield "fp4_quantize", QuantizeProblem(layer.k, dtype)


def norm_problems(width: Any, serving: Serving, target: Target) -> Iterator[tuple[str, Any]]:
    for dtype in serving.dtypes_for(target):
        yield "rms_norm", NormProblem(width, dtype)


def caches_of(layer: Attention, serving: Serving, fp8_kv: bool) -> list[tuple[int, bool]]:
    """Page sizes, 0 for none, and whether the cache is FP8.

    transformers, and an engine's prefill, have 16 bits and no pages. Speculative trees see any cache as pages of 1.
    """
    if layer.sparse:  # either engine may choose the FP8 layout by itself
        return [(0, fp8) for fp8 in sorted(serving.fp8_caches(fp8_kv or not serving.kv_dtypes))]
    sizes = 1, *(serving.page_sizes or sorted(PAGE_CLASSES))
    # Any model can be served with an FP8 cache, so by default it gets those kernels where they exist.
    fp8_kv |= not (serving.kv_dtypes or layer.absorbed or layer.head_dim % 16 or layer.value_dim % 16)
    paged = product(sizes, sorted(serving.fp8_caches(fp8_kv))) if layer.cached else ()
    return list(dict.fromkeys([*([] if layer.absorbed else [(0, False)]), *paged]))


def attention_problems(
    layer: Attention, page_size: int, fp8: bool, serving: Serving, target: Target
) -> Iterator[tuple[str, Any]]:
    sizes = layer.heads, layer.kv_heads, layer.head_dim, layer.value_dim
    if layer.sparse:  # the engines run it only in bf16
        yield "attention", AttentionProblem(*sizes, absorbed=True, sparse=True, scaled_v=fp8)
        return
    # Engines round queries to an FP8 cache's dtype, and the result's dtype then no longer follows the model's.
    for dtype in dict.fromkeys([*serving.dtypes_for(target), *([_usual_dtype(target)] if fp8 else [])]):
        for ver, fp8_q in product(_VERSIONS, dict.fromkeys([False, fp8 and not layer.absorbed])):
            traits = fp8, page_size, layer.softcap, layer.absorbed
            yield "attention", AttentionProblem(*sizes, dtype, *traits, ver=ver, fp8_q=fp8_q)
        yield "merge_state", MergeProblem(layer.value_dim, dtype)
