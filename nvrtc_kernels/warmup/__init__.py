"""Building kernels ahead of serving, from a model's layers or from recorded requests."""
