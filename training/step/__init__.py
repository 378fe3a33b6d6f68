"""One optimizer step, as both engines run it."""
