"""The web application of `polytag label`, and its page."""
