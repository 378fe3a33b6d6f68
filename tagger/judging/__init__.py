"""What `evaluate` does with any model or export."""
