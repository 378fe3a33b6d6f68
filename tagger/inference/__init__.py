"""Opens a model or an export, and runs it over images. Only TensorFlow's runtimes import it."""
