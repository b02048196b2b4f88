"""Render, compile, cache and launch. Nothing here knows a particular kernel."""
