"""A router: from a token to its experts and their weights."""
