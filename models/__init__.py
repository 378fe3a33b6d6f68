"""Networks, heads and weight import."""
