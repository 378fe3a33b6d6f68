"""The model function, the engines that run it, and everything around a run."""
