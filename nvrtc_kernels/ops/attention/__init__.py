"""Forward attention with FlashAttention's interface."""
