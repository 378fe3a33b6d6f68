"""`polytag fit` and `--recipe=auto`: from records and a time budget to a finished model."""
