"""A tagger's network, its description, its folder, and pretrained weights."""
