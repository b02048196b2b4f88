"""Importing this module lets transformers load ModelOpt checkpoints, and adds attn_implementation="nvrtc_kernels"."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from .attention import NAME, attend
from .config import METHOD, claim_checkpoints
from .in_place import quantize_model, set_batch_invariant
from .masks import make_mask
from .quantizer import ModelOptQuantizer

__all__ = ["quantize_model", "set_batch_invariant"]

claim_checkpoints()
AUTO_QUANTIZER_MAPPING[METHOD] = ModelOptQuantizer
AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
