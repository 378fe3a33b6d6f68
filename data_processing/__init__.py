"""From annotation files to records, and from records to batches."""
