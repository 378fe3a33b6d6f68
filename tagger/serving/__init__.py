"""A model in use: in a program, or behind a server. An export needs no TensorFlow here."""
