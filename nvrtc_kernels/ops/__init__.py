"""The operations. Each has a pure plan, an op that checks and launches, and a plain-torch reference."""
