"""Which calls the engine plugins take, and with which activations. Pure, so that prewarm gives the same answer.

They take a call where we have measured a win, or where the engine has only a fallback. Turing, Ampere and Ada are
judged by the portable kernels' times on Hopper.
"""

from dataclasses import dataclass
from typing import Any

from ..checkpoints.algorithms import Algorithm
from ..models.attention import SPARSE_HEADS
from ..quant.formats import FORMATS
from ..quant.inputs import FP8

STAYS = "stays with the engine"
_TURING, _HOPPER = 75, 90
_NATIVE_FROM = {"FP8": 89, "FP4": 100, "MXFP8": 100}  # the first capability with tensor cores for them
_WIDEST_HEAD = 256


def reason_in_name(name: str) -> str | None:
    """DeepSeek V4's wo_a is a product for each group of heads, and vLLM runs an indexer's wk in 16 bits."""
    return "the model reads its weight itself" if name.endswith((".markov_w2", ".wo_a", ".indexer.wk")) else None


@dataclass(frozen=True)
class Situation:
    capability: int  # 0 without a GPU
    weight_only: bool = False
    fp8_activations: bool = False
    is_deterministic: bool = False
    strict_switch: str | None = None  # the engine's setting that forbids 16-bit activations for W4A4 and W8A8

    def is_native(self, algorithm: Algorithm) -> bool:
        """Whether the GPU multiplies its activations, or MXFP4's weights, without widening them."""
        activations = "FP4" if algorithm.format == "mxfp4" else algorithm.activations
        return self.capability >= _NATIVE_FROM.get(activations, 1000)

    def input_format(self, algorithm: Algorithm) -> str | None:
        """Of a layer that we take. Batch-invariant calls keep 16 bits in any case."""
        format = FORMATS[algorithm.format]
        if self.weight_only or self.is_deterministic or self.strict_switch or not format.takes_fp8:
            return None
        if algorithm.activations == "FP8" and format.bits == 8 and self.capability == _HOPPER:
            return FP8
        return FP8 if self.fp8_activations and self.capability >= _NATIVE_FROM["FP8"] else None

    def reason_to_leave(self, algorithm: Algorithm) -> str | None:
        """Why such a linear layer or stack of experts stays with the engine, whatever its shape."""
        if algorithm.format not in FORMATS:
            return f"the plugin does not serve {algorithm.format}"
        if algorithm.activations and (FORMATS[algorithm.format].whole_row or algorithm.activations not in _NATIVE_FROM):
            return f"the engine multiplies its {algorithm.activations} activations natively, and the plugin does not"
        if algorithm.activations and self.strict_switch:
            return f"{self.strict_switch} forbids 16-bit activations in place of its {algorithm.activations} ones"
        if not self.is_native(algorithm) or self.weight_only:
            return None
        if self.capability == _HOPPER and self.input_format(algorithm):
            return None
        what = f"{algorithm.activations} activations" if algorithm.activations else "MXFP4"
        switch = "NVRTC_KERNELS_WEIGHT_ONLY=1"
        return f"this GPU multiplies {what} natively, and we have measured no win ({switch} takes it anyway)"

    def answer(self, algorithm: Algorithm) -> str:
        if reason := self.reason_to_leave(algorithm):
            return f"{STAYS}: {reason}"
        return "ours, with FP8 activations" if self.input_format(algorithm) else "ours"

    def reason_to_leave_attention(
        self, *, paged: bool = True, fp8: bool = False, head_dim: int = 128, sparse_heads: int = 0
    ) -> str | None:
        """`sparse_heads` is the number of heads in a call with chosen keys."""
        if head_dim > _WIDEST_HEAD:
            return f"its heads are wider than {_WIDEST_HEAD}, and we have measured no win over the engine there"
        if fp8 and not paged and not sparse_heads:
            return "it is FP8 prefill without a cache, which FlashAttention multiplies natively"
        if sparse_heads and self.capability // 10 == 12:
            return "the engine does not call FlashMLA on this GPU"
        if self.capability > _HOPPER and self.capability // 10 != 12:
            return "the engine has kernels for this GPU's tensor cores, and we have measured no win"
        if self.capability != _HOPPER:  # the engine has FlashAttention-2
            return None
        if self.is_deterministic:
            return "we have measured no win over the engine in decode without split-KV"
        if 0 < sparse_heads < SPARSE_HEADS:
            return f"FlashMLA is faster in sparse attention with fewer than {SPARSE_HEADS} heads"
        return None

    def attention_answer(self, **traits: Any) -> str:
        if traits.get("sparse_heads") and self.capability < _HOPPER:
            return f"{STAYS}: the engine's indexer needs Hopper or later"
        if self.capability == _TURING:
            return f"{STAYS}: the engine does not call FlashAttention on this GPU"
        reason = self.reason_to_leave_attention(**traits)
        return f"{STAYS}: {reason}" if reason else "ours"
