"""Teaches a small network what a large model knows. `steps.py` has it from top to bottom."""
