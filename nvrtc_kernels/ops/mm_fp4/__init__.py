"""Four-bit activations: nk.fp4_quantize and nk.mm_fp4, with FlashInfer's arguments and layouts."""
