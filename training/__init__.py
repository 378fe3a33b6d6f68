"""A trainer for any model function: the controller, the engines and the model folder."""
