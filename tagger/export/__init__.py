"""Writes a tagger in the formats that other programs run."""
