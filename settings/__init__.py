"""The resolved settings of a run. Nothing here imports TensorFlow."""
