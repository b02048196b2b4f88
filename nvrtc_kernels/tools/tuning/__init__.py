"""The logic of `tune`."""
