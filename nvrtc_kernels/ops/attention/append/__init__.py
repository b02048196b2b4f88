"""The calls of flash_attn_with_kvcache that append to the cache, or choose each sequence's place in it."""
