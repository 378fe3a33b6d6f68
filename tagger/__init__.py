"""The product: polytag's own model function, and what trains, validates and uses it."""
