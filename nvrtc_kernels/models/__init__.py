"""A model's files -> its quantised layers as an engine runs them -> their kernels."""
