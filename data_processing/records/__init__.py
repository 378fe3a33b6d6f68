"""Records on disk, without TensorFlow: framing, examples, the manifest, the index and checks."""
