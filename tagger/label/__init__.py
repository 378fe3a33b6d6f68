"""Labelling with a model in the loop: all of `polytag label` but its web application."""
