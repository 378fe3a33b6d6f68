"""The functions of docs/api.md."""
