"""The calls that servers make: transformers through our integration, and an engine shaped like SGLang's backend."""

import torch

import nvrtc_kernels as nk

FP8 = torch.float8_e4m3fn


def generate(folder, device, dtype, batch_invariant=False):
    from nvrtc_kernels.integrations.transformers import set_batch_invariant
    from tests.support.twins import load

    model = load(folder, device, dtype=dtype, attn_implementation="nvrtc_kernels")
    set_batch_invariant(model, batch_invariant)
    for batch, length, cache in ((1, 3, "dynamic"), (2, 40, "static"), (3, 130, "dynamic")):
        ids = torch.randint(3, 64, (batch, length), device=device)
        real = (torch.arange(length, device=device) >= torch.arange(batch, device=device)[:, None]).long()
        options = {"min_new_tokens": 2, "max_new_tokens": 2, "pad_token_id": 0, "disable_compile": True}
        model.generate(ids, attention_mask=real, cache_implementation=cache, **options)


class Engine:
    """One rank's attention, for two requests."""

    def __init__(self, device, dtype, heads, page_size=1, fp8=False, ver=3):
        self.device, self.dtype, self.heads, self.page_size, self.ver = device, dtype, heads, page_size, ver
        self.cache_dtype = FP8 if fp8 else dtype

    def random(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def integers(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def paged(self, k, v, absorbed=False, **options):
        """Decode, verification and prefill; then a speculative tree, whose second part has pages of one token."""

        def call(new, page_size, **more):
            q, qv = (self.random(2 * new, self.heads, each.shape[-1]).to(self.cache_dtype) for each in (k, v))
            table = torch.arange(len(k) // page_size, dtype=torch.int32, device=self.device).view(2, -1)
            return nk.flash_attn_with_kvcache(
                q,
                *(each.unflatten(0, (-1, page_size)) for each in (k, v)),
                qv=qv if absorbed else None,
                page_table=table,
                cache_seqlens=self.integers(100, 128),
                cu_seqlens_q=self.integers(0, new, 2 * new),
                max_seqlen_q=new,
                out=self.random(*qv.shape),
                ver=self.ver,
                **options | more,
            )

        for new in (1, 4, 80):
            for num_splits in (0, 1):
                call(new, self.page_size, causal=True, num_splits=num_splits)
        (a, lse_a), (b, lse_b) = (call(4, size, return_softmax_lse=True) for size in (self.page_size, 1))
        nk.merge_state(a, lse_a.T.contiguous(), b, lse_b.T.contiguous())

    def ordinary(self, kv_heads, dim, sinks=False, **options):
        k, v = self.random(2, 256, kv_heads, dim).to(self.cache_dtype)
        self.paged(k, v, sinks=self.random(self.heads) if sinks else None, **options)

    def latent(self):
        q, k, v = (self.random(160, self.heads, width) for width in (192, 192, 256))
        starts = self.integers(0, 60, 160)
        (a, lse_a), (b, lse_b) = (
            nk.flash_attn_varlen_func(
                q, k, v[..., 128:], starts, starts, 100, 100, causal=causal, return_softmax_lse=True, ver=self.ver
            )
            for causal in (True, False)
        )
        nk.merge_state(a, lse_a.T.contiguous(), b, lse_b.T.contiguous())
        cache = self.random(256, 1, 576).to(self.cache_dtype)
        self.paged(cache[..., 512:], cache[..., :512], absorbed=True)
