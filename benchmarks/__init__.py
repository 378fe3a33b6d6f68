"""Measurements behind docs/benchmarks.md. Not installed."""
