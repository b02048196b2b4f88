"""`doctor --validate`: compares each gated kernel with the portable one, on the user's GPU."""
