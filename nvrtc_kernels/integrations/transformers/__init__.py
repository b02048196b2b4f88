"""Importing this module lets transformers load ModelOpt checkpoints, and adds attn_implementation="nvrtc_kernels"."""

import contextlib

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from .attention import NAME, attend
from .config import METHOD, claim_checkpoints
from .in_place import quantize_model, set_batch_invariant
from .layers import count_packed_weights
from .loading import load
from .masks import make_mask
from .quantizer import ModelOptQuantizer

__all__ = ["load", "quantize_model", "set_batch_invariant"]

claim_checkpoints()
count_packed_weights()
AUTO_QUANTIZER_MAPPING[METHOD] = ModelOptQuantizer
AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
with contextlib.suppress(ImportError):  # PEFT is optional
    from .adapters import teach_peft

    teach_peft()
