"""Image files as pixels: formats, decoding, preprocessing and near-duplicates. No TensorFlow."""
