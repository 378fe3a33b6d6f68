"""From records or arrays to batches: order, parsing, preprocessing and augmentation."""
