"""Backbones and heads: TensorFlow ops on a context. They know no files, flags or engines."""
