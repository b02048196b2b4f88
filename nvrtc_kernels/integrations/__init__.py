"""Adapters to other libraries. Each is imported only on demand."""
