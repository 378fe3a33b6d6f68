"""Makes a finished model from labelled images, within a time budget."""
