"""Measures, compares and calibrates models, writes the report, and chooses what to label next."""
